// A warp tests 32 queries against a word of 32 keys: each lane brings one of both.
#pragma once

#include "core/relations.h"
#include "cuda/warp.cuh"

namespace pymask::cuda {

// Bit i says whether lane i's `low` is below this lane's `end`, and its `high` not below `begin`.
// No low or high is above `most`. A vote gathers one binary digit of them all, so the 32
// comparisons run side by side.
__device__ __forceinline__ uint32_t small_keys_meeting(uint32_t begin, uint32_t end, uint32_t low,
                                                       uint32_t high, uint32_t most) {
  uint32_t below_begin = 0, below_end = 0;
#pragma unroll 1
  for (uint32_t digit = 1; digit <= most; digit *= 2) {
    const auto compare = [&](uint32_t value, uint32_t limit, uint32_t below) {
      const uint32_t zeros = lanes_where((value & digit) == 0);
      return limit & digit ? below | zeros : below & zeros;
    };
    below_begin = compare(high, begin, below_begin);
    below_end = compare(low, end, below_end);
  }
  if (begin > most) return 0;
  return (end > most ? kAllLanes : below_end) & ~below_begin;
}

// Bit i says whether lane i's key meets this lane's query.
__device__ __forceinline__ uint32_t keys_meeting(Interval query, Interval key) {
  const uint32_t present = lanes_where(!key.empty());
  const Interval hull = warp_hull(key);
  const uint64_t spread = distance(hull.low, hull.high);
  if (present == 0 || spread == 0) return query.contains(hull.low) ? present : 0;
  if (spread < INT32_MAX) {
    const Span met = overlap(query, hull.low, spread + 1);
    return present & small_keys_meeting(met.begin, met.end, distance(hull.low, key.low),
                                        distance(hull.low, key.high), spread);
  }
  uint32_t bits = 0;
#pragma unroll 1
  for (int lane = 0; lane < kLanes; ++lane) {
    const Interval other{__shfl_sync(kAllLanes, key.low, lane),
                         __shfl_sync(kAllLanes, key.high, lane)};
    bits |= uint32_t(query.meets(other)) << lane;
  }
  return bits;
}

// Bit i says whether a table lets this lane's entry see lane i's key. Each column is read once.
__device__ __forceinline__ uint32_t keys_in_table(const Plane& plane, const Step& step, int entry,
                                                  Interval key) {
  const int own =
      key.empty() ? kNoEntry : block_of(key.low, step.key_block, plane.views[step.data].items);
  uint32_t bits = 0;
  for (uint32_t left = lanes_where(own != kNoEntry); left;) {
    const int item = __shfl_sync(kAllLanes, own, __ffs(left) - 1);
    const uint32_t sharing = lanes_where(own == item);
    if (entry != kNoEntry && plane.at(step.data, entry, item) != 0) bits |= sharing;
    left &= ~sharing;
  }
  return bits;
}

// The same for any scattered test.
__device__ __forceinline__ uint32_t scattered_keys(const Plane& plane, const Step& step, int entry,
                                                   Interval key) {
  if (step.relation == Relation::kTable) return keys_in_table(plane, step, entry, key);
  uint32_t bits = 0;
#pragma unroll 1
  for (int item = 0; item < plane.views[step.data].items; ++item) {
    bits |= keys_meeting(listed_range(plane, step, entry, item), key);
  }
  return bits;
}

// Some consecutive entries of a tensor, read by loops so plain that their loads overlap.
struct KeyEntries {
  const View* table;
  const char* start;
  int count;

  __device__ __forceinline__ const char* address_of(int column) const {
    return start + column * table->token_stride;
  }

  // Calls visit(word, entry) with this lane's entry of each word. Lanes past the end get the last.
  template <class Bits, class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    const int64_t stride = table->token_stride;
    const char* address = address_of(lane_index());
    const int whole_words = uint32_t(count) / kLanes, rest = uint32_t(count) % kLanes;
#pragma unroll 4
    for (int word = 0; word < whole_words; ++word, address += kLanes * stride) {
      visit(word, read<Bits>(address));
    }
    if (rest > 0)
      visit(whole_words, read<Bits>(address - greater(lane_index() + 1 - rest, 0) * stride));
  }
};

// What a first look at up to 33 words of keys shows. Bit w is about word w + 1.
struct KeySummary {
  uint32_t changed = kAllLanes;  // the word may differ from the one before it
  uint32_t wanted = kAllLanes;   // the word may hold a value that some query accepts
  bool first_wanted = true;
};

// Ids come in long runs, and most are far from a tile's queries, so few words need more than this.
__device__ __forceinline__ KeySummary summarize_keys(KeyEntries entries, Interval accepted) {
  KeySummary own{0, 0, false};
  with_width(entries.table->width, [&](auto type) {
    using Bits = decltype(type);
    // Wrapping at the entries' width may take a value for accepted that is not, never the reverse.
    const Bits low = Bits(accepted.low);
    const Bits reach = Bits(lesser<uint64_t>(distance(accepted.low, accepted.high), Bits(-1)));
    Bits previous = read<Bits>(entries.address_of(lesser(lane_index(), entries.count - 1)));
    own.first_wanted = Bits(previous - low) <= reach;
    entries.for_each<Bits>([&](int word, Bits value) {
      const uint32_t bit = __funnelshift_lc(1u << 31, 0, word);  // none for word 0
      if (value != previous) own.changed |= bit;
      if (Bits(value - low) <= reach) own.wanted |= bit;
      previous = value;
    });
  });
  const uint32_t wanted = warp_or(own.wanted);
  const bool first_wanted = any_lane(own.first_wanted);
  // Between two words that no query wants, a change makes no difference.
  return {warp_or(own.changed) & (wanted | wanted << 1 | first_wanted), wanted, first_wanted};
}

}  // namespace pymask::cuda
