// Produces the cells of a plane's rows, for dense masks, counts and intervals alike.
//
// `open(row)` gives a row's sink. The sink gets fill(cells, seen) and expand(cells, bits) from left
// to right until the row is covered, and then finish(). Spans may be empty, and bits past one are
// 0. For a row that equals the one above, a sink that has repeat() may take that call instead.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cpu/scanner.h"

namespace pymask::cpu {

// The keys of one plane that pass every test that ignores the query.
struct OpenKeys {
  OpenKeys(const Plane& plane, const Axis& columns) {
    const auto narrows = [](const Step& step) { return step.ignores_query; };
    if (std::none_of(plane.steps, plane.steps + plane.step_count(), narrows)) {
      extent = {0, columns.length};  // so a decode step costs the same in any cache
      return;
    }
    words.assign(ceil_div(columns.length, kWordKeys), UINT64_MAX);
    words.back() = bits_below<uint64_t>((columns.length - 1) % kWordKeys + 1);
    for (int i = 0; i < plane.step_count(); ++i) {
      if (plane.steps[i].ignores_query) narrow(plane, plane.steps[i], columns);
    }
    const auto is_open = [](uint64_t word) { return word != 0; };
    const int64_t low = std::find_if(words.begin(), words.end(), is_open) - words.begin();
    const int64_t high = words.rend() - std::find_if(words.rbegin(), words.rend(), is_open);
    if (low < high) {
      extent = {low * kWordKeys + __builtin_ctzll(words[low]),
                (high - 1) * kWordKeys + bit_length(words[high - 1])};
    }
    int64_t count = 0;
    for (const uint64_t word : words) count += count_bits(word);
    has_holes = count != extent.end - extent.begin;
  }

  void narrow(const Plane& plane, const Step& step, const Axis& columns) {
    const int64_t first = place_of(step, columns.token(plane.sample, 0));
    const uint64_t flip = step.negate ? UINT64_MAX : 0;
    const auto keep = [flip, open = words.data()](int64_t word, uint64_t holds) {
      open[word] &= holds ^ flip;
    };
    if (step.relation == Relation::kKeyFlag) {
      const Flags flags = flags_of(plane.views[step.key.view], plane.sample, plane.head);
      return read_flags(flags, first, columns.length, keep);
    }
    const Interval accepted = query_side(plane, step, Token{});
    for (int64_t column = 0; column < columns.length; column += kWordKeys) {
      uint64_t holds = bits_of<uint64_t>(overlap(accepted, wrapping_add(first, column), kWordKeys));
      if (!counts_values(step, columns)) {
        holds = 0;
        for (int64_t i = 0; i < kWordKeys; ++i) {
          const Interval key = key_side(plane, step, columns.token(plane.sample, column + i));
          holds |= uint64_t(accepted.meets(key)) << i;
        }
      }
      keep(column / kWordKeys, holds);
    }
  }

  std::vector<uint64_t> words;
  Span extent{0, 0};
  bool has_holes = false;
};

template <class Sink, class = void>
constexpr bool kCanRepeat = false;
template <class Sink>
constexpr bool kCanRepeat<Sink, std::void_t<decltype(&Sink::repeat)>> = true;

template <class Open>
void produce_band(const Geometry& geometry, const Plane& plane, Span rows, const Open& open) {
  const OpenKeys keys(plane, geometry.columns);
  const BandWidths band = plane.formula->band;
  const int64_t columns = geometry.columns.length;
  const int64_t first = geometry.columns.token(plane.sample, 0).position;
  int64_t cells = 0;
  for (int64_t row = rows.begin; row < rows.end; ++row, cells += columns + kWordKeys) {
    if (cells >= loops::kWorkBetweenPolls) loops::poll(), cells = 0;
    auto sink = open(row);
    const int64_t query = geometry.rows.token(plane.sample, row).position;
    const Span window = overlap(around(query, band.left, band.right), first, columns);
    Span seen{greater(window.begin, keys.extent.begin), lesser(window.end, keys.extent.end)};
    if (seen.begin >= seen.end) seen = {0, 0};
    sink.fill({0, seen.begin}, false);
    if (!keys.has_holes) sink.fill(seen, true);
    for (int64_t begin = seen.begin, end; keys.has_holes && begin < seen.end; begin = end) {
      const int64_t word = begin / kWordKeys;
      end = lesser((word + 1) * kWordKeys, seen.end);
      sink.expand({begin, end}, keys.words[word] >> begin % kWordKeys & all_of({begin, end}));
    }
    sink.fill({seen.end, columns}, false);
    sink.finish();
  }
}

template <class Open>
void produce_formula(const Geometry& geometry, const Plane& plane, Span rows, const Open& open) {
  constexpr int64_t kGroupRows = 64;
  // Decided cells, or one word that the rows share or that each must work out.
  struct Run {
    Span cells;
    TileState state;
    Shared shared;
    uint64_t rows;  // those that may see part of the cells
  };
  Scanner scanner(geometry, plane, kWordKeys);
  std::vector<Run> runs;
  const auto add = [&](Span cells, TileState state, Shared shared, uint64_t seeing) {
    if (state != kPartial && !runs.empty() && runs.back().state == state) {
      runs.back().cells.end = cells.end;
    } else {
      runs.push_back({cells, state, shared, seeing});
    }
  };
  const auto visit = [&](Span words, TileState state) {
    if (state != kPartial) return add(scanner.columns_of(words), state, {}, 0);
    for (int64_t word = words.begin; word < words.end; ++word) {
      bool exact;
      const Span cells = scanner.columns_of(word);
      const Shared shared = scanner.shared(word, exact);
      const TileState own = !shared.some                    ? kEmpty
                            : shared.every == all_of(cells) ? kFull
                                                            : kPartial;
      add(cells, own, shared, own == kPartial ? scanner.rows_seeing(word) : 0);
    }
  };
  for (int64_t first = rows.begin; first < rows.end; first += kGroupRows) {
    const int64_t last = lesser(first + kGroupRows, rows.end);
    scanner.select({first, last});
    runs.clear();
    scanner.scan([](Span) { return false; }, visit);
    for (int64_t row = first; row < last; ++row) {
      auto sink = open(row);
      if constexpr (kCanRepeat<decltype(sink)>) {
        if (scanner.repeats(row - first) && sink.repeat()) continue;
      }
      for (const Run& run : runs) {
        if (!(run.rows >> (row - first) & 1)) {
          sink.fill(run.cells, run.state == kFull);
        } else if (run.shared.some == run.shared.every) {
          sink.expand(run.cells, run.shared.some);
        } else {
          sink.expand(run.cells, scanner.bits(row - first, run.cells.begin / kWordKeys));
        }
      }
      sink.finish();
    }
  }
}

template <class Open>
void produce_rows(const Geometry& geometry, const Plane& plane, Span rows, const Open& open) {
  if (plane.formula->has_one_band && !geometry.columns.listed()) {
    produce_band(geometry, plane, rows, open);
  } else {
    produce_formula(geometry, plane, rows, open);
  }
}

}  // namespace pymask::cpu
