// A warp evaluates a formula on a tile of 32 rows, one to a lane.
//
// It takes one step at a time over the whole tile, so a query's interval is worked out once. Most
// steps turn out full or empty there, and touch no bits.
#pragma once

#include "cuda/bit_stack.cuh"
#include "cuda/key_words.cuh"

namespace pymask::cuda {

// The bits of a word from `first` up, for any `first`.
__device__ __forceinline__ uint32_t bits_from(int first) {
  return __funnelshift_lc(0, kAllLanes, greater(first, 0));
}

class TileFormula {
 public:
  // The tile has `columns` columns from `first_column` on, and this lane takes `row`.
  __device__ __forceinline__ TileFormula(const Geometry& geometry, const Plane& plane, int row,
                                         int first_column, int columns)
      : geometry_(geometry),
        plane_(plane),
        row_(row),
        first_column_(first_column),
        columns_(columns) {}

  // The tile's exact state. If it is partial, the stack's bottom level holds its bits, and any bits
  // past the last column repeat that column's. With `kKeysOnly`, a formula that `has_one_band` is
  // evaluated without that band.
  template <bool kKeysOnly = false>
  __device__ __forceinline__ TileState evaluate(StackShape shape) const {
    const int level = shape.level_words();
    BitRow top{bottom_row(shape, lane_index()).start - level};
    TileState state = kFull;
    uint64_t states_below = 0;  // two bits for each level
    const int steps = plane_.step_count();
#pragma unroll 1
    for (int i = 0; i < steps; ++i) {
      const Step& step = plane_.steps[i];
      const bool merges = step.relation == Relation::kMerge;
      const TileState popped = state;
      if (merges) {
        state = TileState(states_below & kPartial), states_below >>= 2, top.start -= level;
      } else if (step.join == Join::kPush) {  // as `and` with a full level
        states_below = states_below << 2 | state, state = kFull, top.start += level;
      }
      if (state == Joiner::final_state(step.join) || (kKeysOnly && !step.ignores_query)) continue;
      const Joiner joiner(top, state, step.join, step.negate && !merges);
      const BitRow above{top.start + level};
      state = merges ? join_level(joiner, popped, above) : join_test(joiner, step, above);
    }
    return state;
  }

 private:
  struct Cells {
    int begin, end;
  };

  __device__ __forceinline__ int words() const { return (columns_ + kLanes - 1) >> 5; }

  __device__ __forceinline__ Token key_token(int column) const {
    return geometry_.columns.token(plane_.sample, first_column_ + column);
  }

  __device__ __forceinline__ TileState join_level(Joiner joiner, TileState state,
                                                  BitRow row) const {
    if (state != kPartial) return joiner.state_given(state == kFull);
#pragma unroll 1
    for (int word = 0; word < words(); ++word) joiner.join(word, row[word]);
    return joiner.state();
  }

  __device__ __forceinline__ TileState join_test(Joiner joiner, const Step& step,
                                                 BitRow spare) const {
    const Token token = geometry_.rows.token(plane_.sample, row_);
    const Reads reads = step.key.reads;
    const bool by_index = reads == Reads::kIndex || reads == Reads::kAtIndex;
    const bool from_tensor = reads == Reads::kAtPosition || reads == Reads::kAtIndex;
    const bool places_count_up = by_index || !geometry_.columns.listed();
    const bool keeps_value = keeps_key_value(step.relation);
    const bool keys_count_up = places_count_up && !from_tensor && keeps_value;

    if (step.scattered) {
      const int entry = int(entry_of(plane_, step, token));
      if (!keys_count_up || step.relation == Relation::kTable) {
        return join_words(joiner, KeySummary(), [&](int column) {
          return scattered_keys(plane_, step, entry, key_side(plane_, step, key_token(column)));
        });
      }
      paint_ranges(step, entry, first_place(by_index), spare);
      return join_level(joiner, kPartial, spare);
    }
    const Interval query = query_side(plane_, step, token);
    if (keys_count_up) return join_cells(joiner, cells_within(query, first_place(by_index)));
    if (!from_tensor && places_count_up && step.relation == Relation::kSameResidue) {
      return join_every_nth(joiner, query, first_place(by_index), step.size);
    }
    if (!from_tensor && keeps_value) return join_listed(joiner, query);
    KeySummary summary;
    KeyEntries entries{nullptr, nullptr, columns_};
    if (places_count_up && from_tensor) {
      const View& table = plane_.views[step.key.view];
      const int64_t first = first_place(by_index);
      if (table.holds(first) && table.holds(first + columns_ - 1)) {
        entries = {&table, table.start(plane_.sample, plane_.head) + first * table.token_stride,
                   columns_};
        if (step.relation == Relation::kKeyFlag) return join_flags(joiner, entries);
        const Interval accepted = keeps_value ? warp_hull(query) : everything();
        if (accepted.empty()) return joiner.state_given(false);
        summary = summarize_keys(entries, accepted);
      }
    }
    const bool keys_are_entries = entries.table && keeps_value;
    return join_words(joiner, summary, [&](int column) {
      return keys_meeting(query, keys_are_entries
                                     ? only(value_at(*entries.table, entries.address_of(column)))
                                     : key_side(plane_, step, key_token(column)));
    });
  }

  __device__ __forceinline__ int64_t first_place(bool by_index) const {
    const Token token = key_token(0);
    return by_index ? token.index : token.position;
  }

  // For keys that count up from `first`. Cells that reach the last column go on past it.
  __device__ __forceinline__ Cells cells_within(Interval query, int64_t first) const {
    const Span span = overlap(query, first, columns_);
    const int begin = int(span.begin), end = int(span.end);
    if (begin == end) return {0, 0};
    return {begin, end == columns_ ? words() * kLanes : end};
  }

  static __device__ __forceinline__ uint32_t word_of(Cells cells, int word) {
    return bits_from(cells.begin - word * kLanes) ^ bits_from(cells.end - word * kLanes);
  }

  __device__ __forceinline__ TileState join_cells(Joiner joiner, Cells cells) const {
    if (!any_lane(cells.end != 0)) return joiner.state_given(false);
    if (!any_lane(cells.begin > 0 || cells.end < columns_)) return joiner.state_given(true);
#pragma unroll 4
    for (int word = 0; word < words(); ++word) joiner.join(word, word_of(cells, word));
    return joiner.state();
  }

  // For keys that count up from `first`, of which those that leave `residue` by `step` pass.
  __device__ __forceinline__ TileState join_every_nth(Joiner joiner, Interval residue,
                                                      int64_t first, int64_t step) const {
    constexpr int64_t kPastTile = 2048;
    const int64_t ahead = residue.low - floor_mod(first, step);
    int next = residue.empty() ? kPastTile : lesser(ahead < 0 ? ahead + step : ahead, kPastTile);
    const int gap = lesser(step, kPastTile);
    uint32_t multiples = 1;
    for (int shift = gap; shift < kLanes; shift *= 2) multiples |= multiples << shift;
#pragma unroll 1
    for (int word = 0; word < words(); ++word) {
      const uint32_t bits = __funnelshift_lc(0, multiples, next);
      next += __popc(bits) * gap - kLanes;
      const int spare = greater((word + 1) * kLanes - columns_, 0);  // these repeat the last column
      joiner.join(word, int32_t(bits << spare) >> spare);
    }
    return joiner.state();
  }

  // For listed positions. In most words, each is seen by all of the queries or by none.
  __device__ __forceinline__ TileState join_listed(Joiner joiner, Interval query) const {
    const View& places = geometry_.columns.places;
    const KeyEntries entries{&places,
                             places.start(plane_.sample, 0) +
                                 (geometry_.columns.first + first_column_) * places.token_stride,
                             columns_};
    const Interval hull = warp_hull(query), core{warp_max(query.low), warp_min(query.high)};
#pragma unroll 1
    for (int word = 0; word < words(); ++word) {
      const int64_t key =
          value_at(places, entries.address_of(lesser(word * kLanes + lane_index(), columns_ - 1)));
      const uint32_t seen_by_all = lanes_where(core.contains(key));
      joiner.join(word, lanes_where(hull.contains(key)) == seen_by_all
                            ? seen_by_all
                            : keys_meeting(query, only(key)));
    }
    return joiner.state();
  }

  __device__ __forceinline__ void paint_ranges(const Step& step, int entry, int64_t first,
                                               BitRow row) const {
#pragma unroll 1
    for (int word = 0; word < words(); ++word) row[word] = 0;
    const int items = plane_.views[step.data].items;
#pragma unroll 1
    for (int item = 0; item < items; ++item) {
      const Cells cells = cells_within(listed_range(plane_, step, entry, item), first);
#pragma unroll 1
      for (int word = cells.begin / kLanes; word * kLanes < cells.end; ++word) {
        row[word] |= word_of(cells, word);
      }
    }
  }

  __device__ __forceinline__ TileState join_flags(Joiner joiner, KeyEntries flags) const {
    with_width(flags.table->width, [&](auto type) {
      using Bits = decltype(type);
      const Bits magnitude = Bits(flags.table->magnitude_bits());
      flags.for_each<Bits>(
          [&](int word, Bits flag) { joiner.join(word, lanes_where((flag & magnitude) != 0)); });
    });
    return joiner.state();
  }

  // For any keys. Equal words in a row are tested once, and only if that can change a cell.
  template <class Test>
  __device__ __forceinline__ TileState join_words(Joiner joiner, KeySummary summary,
                                                  Test test) const {
#pragma unroll 1
    for (int word = 0; word < words();) {
      const uint32_t later_changes = __funnelshift_rc(summary.changed, 0, word);
      const int end = later_changes ? lesser(word + __ffs(later_changes), words()) : words();
      const bool is_wanted = word == 0 ? summary.first_wanted : summary.wanted >> (word - 1) & 1;
      uint32_t bits = 0;
      if (is_wanted && (end > word + 1 || any_lane(joiner.open(word) != 0))) {
        bits = test(lesser(word * kLanes + lane_index(), columns_ - 1));
      }
      if (word == 0 && end == words()) {
        if (!any_lane(bits != 0)) return joiner.state_given(false);
        if (!any_lane(bits != kAllLanes)) return joiner.state_given(true);
      }
#pragma unroll 4
      for (; word < end; ++word) joiner.join(word, bits);
    }
    return joiner.state();
  }

  const Geometry& geometry_;
  const Plane& plane_;
  const int row_, first_column_, columns_;
};

}  // namespace pymask::cuda
