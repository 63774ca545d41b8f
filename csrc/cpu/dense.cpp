#include <algorithm>

#include "parallel.h"
#include "row_writer.h"
#include "sample_index.h"

namespace pymask::cpu {
namespace {

// The keys of one sample that pass every test that ignores the query.
struct OpenKeys {
  OpenKeys(const Program& program, int64_t sample)
      : words(ceil_div(program.columns.length, kWordKeys), ~uint64_t(0)) {
    const int64_t columns = program.columns.length, first = program.columns.position(sample, 0);
    words.back() = bits_below<uint64_t>((columns - 1) % kWordKeys + 1);
    for (int i = 0; i < program.step_count; ++i) {
      const Step& step = program.steps[i];
      if (!step.ignores_query()) continue;
      const uint64_t flip = step.negate ? UINT64_MAX : 0;
      const auto keep = [flip, open = words.data()](int64_t word, uint64_t holds) {
        open[word] &= holds ^ flip;
      };
      if (step.relation == Relation::kValid) {
        read_nonzero(program.views[step.data], sample, first, columns, keep);
        continue;
      }
      const Interval accepted = always_accepted(program, step, sample);
      for (int64_t column = 0; column < columns; column += kWordKeys) {
        const KeyWord keys(program, step, sample, wrapping_add(first, column),
                           lesser(kWordKeys, columns - column));
        keep(column / kWordKeys, keys.bits_within(accepted));
      }
    }
    const auto is_open = [](uint64_t word) { return word != 0; };
    const int64_t low = std::find_if(words.begin(), words.end(), is_open) - words.begin();
    const int64_t high = words.rend() - std::find_if(words.rbegin(), words.rend(), is_open);
    if (low < high) {
      extent = {low * kWordKeys + __builtin_ctzll(words[low]),
                high * kWordKeys - __builtin_clzll(words[high - 1])};
    }
    int64_t count = 0;
    for (const uint64_t word : words) count += __builtin_popcountll(word);
    has_holes = count != extent.end - extent.begin;
  }

  std::vector<uint64_t> words;
  Span extent{0, 0};
  bool has_holes;
};

template <class Cell>
void write_band(const Program& program, const DenseJob& job, Band band, int64_t sample, Span rows) {
  const OpenKeys open(program, sample);
  const int64_t columns = program.columns.length, first = program.columns.position(sample, 0);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const RowWriter<Cell> writer(job, sample, row);
    const Span window =
        overlap(around(program.rows.position(sample, row), band.left, band.right), first, columns);
    const Span seen{greater(window.begin, open.extent.begin), lesser(window.end, open.extent.end)};
    if (seen.begin >= seen.end) {
      writer.fill({0, columns}, job.unmask_empty_rows);
      continue;
    }
    writer.fill({0, seen.begin}, false);
    bool sees_a_key = !open.has_holes;
    if (open.has_holes) {
      for (int64_t begin = seen.begin; begin < seen.end;) {
        const int64_t word = begin / kWordKeys, end = lesser((word + 1) * kWordKeys, seen.end);
        const uint64_t bits = open.words[word] >> begin % kWordKeys;
        writer.expand({begin, end}, bits);
        sees_a_key |= (bits & bits_below<uint64_t>(end - begin)) != 0;
        begin = end;
      }
    } else {
      writer.fill(seen, true);
    }
    writer.fill({seen.end, columns}, false);
    if (job.unmask_empty_rows && !sees_a_key) writer.fill({0, columns}, true);
  }
}

template <class Cell>
void write_formula(const Program& program, const DenseJob& job, int64_t sample, Span rows) {
  struct Run {
    Span cells;
    TileState state;
  };
  const int64_t columns = program.columns.length;
  SampleIndex index(program, sample, kWordKeys);
  std::vector<Run> runs;
  for (int64_t first = rows.begin; first < rows.end; first += kGroupRows) {
    const int64_t last = lesser(first + kGroupRows, rows.end);
    index.select({first, last});
    runs.clear();
    index.scan([](Span) { return false; },
               [&](Span words, TileState state) {
                 const int64_t end = lesser(words.end * kWordKeys, columns);
                 if (state != kMixed && !runs.empty() && runs.back().state == state) {
                   runs.back().cells.end = end;
                 } else {
                   runs.push_back({{words.begin * kWordKeys, end}, state});
                 }
               });
    for (int64_t row = first; row < last; ++row) {
      const RowWriter<Cell> writer(job, sample, row);
      bool sees_a_key = false;
      for (const Run& run : runs) {
        if (run.state == kMixed) {
          const uint64_t bits = index.bits(row - first, run.cells.begin / kWordKeys);
          writer.expand(run.cells, bits);
          sees_a_key |= (bits & bits_below<uint64_t>(run.cells.end - run.cells.begin)) != 0;
        } else {
          writer.fill(run.cells, run.state == kFull);
          sees_a_key |= run.state == kFull;
        }
      }
      if (job.unmask_empty_rows && !sees_a_key) writer.fill({0, columns}, true);
    }
  }
}

}  // namespace

void dense(const Program& program, const DenseJob& job) {
  const int64_t rows = program.rows.length, row_bytes = program.columns.length * job.width;
  const int64_t extent = job.row(program.samples - 1, rows - 1) + row_bytes - job.out;
  if (extent == program.samples * rows * row_bytes) prefer_huge_pages(job.out, extent);
  Band band;
  const bool is_band = as_band(program, band);
  with_width(job.width, [&](auto cell) {
    using Cell = decltype(cell);
    if (is_band) {
      for_each_piece(program.samples, rows, row_bytes, [&](int64_t sample, Span piece) {
        write_band<Cell>(program, job, band, sample, piece);
      });
    } else {
      for_each_piece(program.samples, rows, row_bytes, [&](int64_t sample, Span piece) {
        write_formula<Cell>(program, job, sample, piece);
      });
    }
  });
}

}  // namespace pymask::cpu
