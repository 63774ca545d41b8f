// A warp tests 32 queries against a word of 32 keys: each lane brings one of both.
#pragma once

#include "core/relations.h"
#include "cuda/warp.cuh"

namespace pymask::cuda {

// Bit i says whether lane i's value is below this lane's limit, given that both are at most `most`.
// A vote gathers one binary digit of all the values, so the 32 comparisons run side by side.
__device__ __forceinline__ uint32_t values_below(uint32_t value, uint32_t limit, uint32_t most) {
  uint32_t below = 0;
#pragma unroll 1
  for (uint32_t digit = 1; digit <= most; digit *= 2) {
    const uint32_t zeros = lanes_where((value & digit) == 0);
    below = limit & digit ? below | zeros : below & zeros;
  }
  return below;
}

// Bit i says whether lane i's key meets this lane's query.
__device__ __forceinline__ uint32_t keys_meeting(Interval query, Interval key) {
  const uint32_t present = lanes_where(!key.empty());
  const Interval hull = warp_hull(key);
  const uint64_t spread = distance(hull.low, hull.high);
  if (present == 0 || spread == 0) return query.contains(hull.low) ? present : 0;
  if (spread < INT32_MAX) {
    const uint32_t values = uint32_t(spread) + 1;
    const Span met = overlap(query, hull.low, values);
    return present & values_below(distance(hull.low, key.low), met.end, values) &
           ~values_below(distance(hull.low, key.high), met.begin, values);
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
  const View& table;
  int64_t first;
  int count;

  __device__ __forceinline__ bool all_present() const {
    return table.holds(first) && table.holds(first + count - 1);
  }

  // Calls visit(word, entry) with this lane's entry of each word. Lanes past the end get the last.
  template <class Bits, class Visit>
  __device__ __forceinline__ void for_each(const Plane& plane, Visit visit) const {
    const int64_t stride = table.token_stride;
    const char* address = table.start(plane.sample, plane.head) + (first + lane_index()) * stride;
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
struct KeySurvey {
  uint32_t changed = kAllLanes;  // the word may differ from the one before it
  uint32_t wanted = kAllLanes;   // the word may hold a value that some query accepts
};

// Ids come in long runs, and most are far from a tile's queries, so few words need more than this.
__device__ __forceinline__ KeySurvey survey_keys(const Plane& plane, KeyEntries entries,
                                                 Interval accepted) {
  KeySurvey own{0, 0};
  with_width(entries.table.width, [&](auto type) {
    using Bits = decltype(type);
    // Wrapping at the entries' width may take a value for accepted that is not, never the reverse.
    const Bits low = Bits(accepted.low);
    const Bits reach = Bits(lesser<uint64_t>(distance(accepted.low, accepted.high), Bits(-1)));
    Bits previous = 0;
    entries.for_each<Bits>(plane, [&](int word, Bits value) {
      const uint32_t bit = __funnelshift_lc(1u << 31, 0, word);  // none for word 0
      if (value != previous) own.changed |= bit;
      if (Bits(value - low) <= reach) own.wanted |= bit;
      previous = value;
    });
  });
  return {warp_or(own.changed), warp_or(own.wanted)};
}

}  // namespace pymask::cuda
