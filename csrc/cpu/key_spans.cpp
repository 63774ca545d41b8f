#include "cpu/key_spans.h"

#include <algorithm>
#include <iterator>

#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace pymask::cpu {
namespace {

int64_t length_of(Span span) { return span.end - span.begin; }

// Gathers a line's record from its rows, which arrive from top to bottom and left to right.
class LineRecorder {
 public:
  LineRecorder(const SpanJob& job, int64_t columns) : job_(job), columns_(columns) { clear(); }

  // `count` cells are seen, and the first and last of `hull` are among them.
  void add(Span hull, int64_t count) {
    row_cells_ += count;
    append(row_, hull);
    if (count != length_of(hull)) return;
    run_ = {run_.end == hull.begin ? run_.begin : hull.begin, hull.end};
    const Span shared{greater(run_.begin, core_.begin), lesser(run_.end, core_.end)};
    if (length_of(shared) > length_of(next_core_)) next_core_ = shared;
  }

  void finish_row() {
    const bool is_solid = row_.size() == 1 && row_cells_ == length_of(row_[0]);
    if (cover_.empty()) {  // below empty rows, a triangle starts at its tip
      is_triangle_ = row_cells_ <= 1 || (is_first_row_ && is_solid);
    } else {
      is_triangle_ &=
          is_solid && row_[0].begin == cover_[0].begin && row_[0].end == cover_[0].end + 1;
    }
    is_first_row_ = false;
    both_.clear();
    std::merge(cover_.begin(), cover_.end(), row_.begin(), row_.end(), std::back_inserter(both_),
               [](Span one, Span other) { return one.begin < other.begin; });
    cover_.clear();
    for (const Span span : both_) append(cover_, span);
    cells_ += row_cells_;
    core_ = next_core_;
    row_.clear();
    row_cells_ = 0;
    run_ = next_core_ = {0, 0};
  }

  void finish_line(int64_t flat_line) {
    int64_t* record = job_.records + flat_line * (kSpanFields + 2 * job_.slots);
    const int64_t count = cover_.size();
    record[kCells] = cells_;
    record[kCoreBegin] = core_.begin;
    record[kCoreEnd] = core_.end;
    record[kIsTriangle] = is_triangle_ && count > 0;
    record[kSpanCount] = count;
    if (count > job_.slots) cover_[job_.slots - 1].end = cover_.back().end;
    for (int64_t slot = 0; slot < job_.slots; ++slot) {
      const Span span = slot < count ? cover_[slot] : Span{columns_, 0};
      record[kSpanFields + 2 * slot] = span.begin;
      record[kSpanFields + 2 * slot + 1] = span.end;
    }
    clear();
  }

 private:
  void append(std::vector<Span>& spans, Span span) const {
    if (spans.empty() || span.begin - spans.back().end >= job_.narrowest_gap) {
      spans.push_back(span);
    } else {
      spans.back().end = greater(spans.back().end, span.end);
    }
  }

  void clear() {
    cover_.clear();
    cells_ = 0;
    core_ = {0, columns_};
    is_first_row_ = true;
  }

  const SpanJob& job_;
  const int64_t columns_;
  std::vector<Span> cover_, row_, both_;
  int64_t cells_, row_cells_ = 0;
  Span core_, next_core_{0, 0}, run_{0, 0};
  bool is_first_row_, is_triangle_ = false;
};

struct SpanSink {
  void fill(Span cells, bool seen) {
    if (seen && cells.begin < cells.end) recorder.add(cells, length_of(cells));
  }
  void expand(Span cells, uint64_t bits) {
    if (!bits) return;
    recorder.add({cells.begin + __builtin_ctzll(bits), cells.begin + bit_length(bits)},
                 count_bits(bits));
  }
  void finish() {
    recorder.finish_row();
    if (ends_line) recorder.finish_line(flat_line);
  }

  LineRecorder& recorder;
  int64_t flat_line;
  bool ends_line;
};

}  // namespace

void key_spans(const Program& program, const SpanJob& job) {
  const int64_t rows = program.rows.length, columns = program.columns.length;
  const int64_t line_cost = lesser(job.line_rows, rows) * (kWordKeys + columns / kWordKeys);
  for_each_piece(program.planes(), job.lines, line_cost, [&](int64_t flat, Span lines) {
    LineRecorder recorder(job, columns);
    const Span piece{lines.begin * job.line_rows, lesser(lines.end * job.line_rows, rows)};
    produce_rows(program, program.plane(flat), piece, [&](int64_t row) {
      const bool ends_line = (row + 1) % job.line_rows == 0 || row + 1 == rows;
      return SpanSink{recorder, flat * job.lines + row / job.line_rows, ends_line};
    });
  });
}

}  // namespace pymask::cpu
