// A warp evaluates a formula on 32 x 32 cells: each lane brings one query and one key.
#pragma once

#include "core/relations.h"
#include "cuda/device_program.cuh"

namespace pymask::cuda {

extern __shared__ uint32_t shared_words[];

// The evaluation stack is indexed at run time, which in registers would spill to local memory.
struct SharedStack {
  static __host__ __device__ int words(const Layout& layout) {
    return layout.stack_depth * kThreadsPerBlock;
  }
  __device__ uint32_t& operator[](int depth) const {
    return shared_words[depth * kThreadsPerBlock + threadIdx.x];
  }
};

__device__ __forceinline__ Interval from_lane(Interval interval, int lane) {
  return {__shfl_sync(kAllLanes, interval.low, lane), __shfl_sync(kAllLanes, interval.high, lane)};
}

// Bit i says whether lane i's key meets this lane's query.
__device__ __forceinline__ uint32_t keys_meeting(Interval query, Interval key) {
  const uint32_t present = __ballot_sync(kAllLanes, !key.empty());
  if (present == 0) return 0;
  const int lead = __ffs(present) - 1;
  const int64_t first = __shfl_sync(kAllLanes, key.low, lead);
  // Ids are mostly equal and positions count up. Neither needs 32 comparisons.
  if (!__any_sync(kAllLanes, !key.empty() && (key.low != first || key.high != first))) {
    return query.contains(first) ? present : 0;
  }
  const bool counts_up = key.low == key.high && key.low >= first &&
                         distance(first, key.low) == uint64_t(lane_index() - lead);
  if (!__any_sync(kAllLanes, !key.empty() && !counts_up)) {
    return present & bits_of<uint32_t>(overlap(query, first, kLanes)) << lead;
  }
  uint32_t bits = 0;
#pragma unroll 2
  for (int lane = 0; lane < kLanes; ++lane) {
    bits |= uint32_t(query.meets(from_lane(key, lane))) << lane;
  }
  return bits;
}

__device__ __forceinline__ uint32_t scattered_keys(const Plane& plane, const Step& step,
                                                   int64_t entry, Interval key) {
  const int items = plane.views[step.data].items;
  uint32_t bits = 0;
  if (step.relation == Relation::kTable) {
    const int own = key.empty() ? kNoEntry : block_of(key.low, step.key_block, items);
#pragma unroll 1
    for (int lane = 0; lane < kLanes; ++lane) {
      const int item = __shfl_sync(kAllLanes, own, lane);
      if (entry != kNoEntry && item != kNoEntry) {
        bits |= uint32_t(plane.at(step.data, entry, item) != 0) << lane;
      }
    }
    return bits;
  }
#pragma unroll 1
  for (int item = 0; item < items; ++item) {
    bits |= keys_meeting(listed_range(plane, step, entry, item), key);
  }
  return bits;
}

// Bit i says whether this lane's row sees lane i's column. It is arbitrary past the last column.
__device__ __forceinline__ uint32_t keys_seen(const Geometry& geometry, const Plane& plane, int row,
                                              int64_t column) {
  SharedStack stack;
  return evaluate(plane, stack, [&](int i) {
    const Step& step = plane.steps[i];
    const Interval key = column < geometry.columns.length
                             ? key_side(plane, step, geometry.columns.token(plane.sample, column))
                             : nothing();
    const Token query = geometry.rows.token(plane.sample, row);
    const uint32_t holds = step.scattered
                               ? scattered_keys(plane, step, entry_of(plane, step, query), key)
                               : keys_meeting(query_side(plane, step, query), key);
    return step.negate ? ~holds : holds;
  });
}

}  // namespace pymask::cuda
