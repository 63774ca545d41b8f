// What the lanes of a whole warp work out together.
#pragma once

#include "cuda/launch.cuh"

namespace pymask::cuda {

__device__ __forceinline__ bool any_lane(bool holds) { return __any_sync(kAllLanes, holds); }

__device__ __forceinline__ uint32_t lanes_where(bool holds) {
  return __ballot_sync(kAllLanes, holds);
}

// GPUs before sm_80 have no instruction for a reduction.
template <class Combine>
__device__ __forceinline__ uint32_t reduce_by_shuffles(uint32_t value, Combine combine) {
  for (int gap = kLanes / 2; gap > 0; gap /= 2) {
    value = combine(value, __shfl_sync(kAllLanes, value, lane_index() ^ gap));
  }
  return value;
}

__device__ __forceinline__ uint32_t warp_or(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(kAllLanes, value);
#else
  return reduce_by_shuffles(value, [](uint32_t a, uint32_t b) { return a | b; });
#endif
}

__device__ __forceinline__ uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  return reduce_by_shuffles(value, [](uint32_t a, uint32_t b) { return greater(a, b); });
#endif
}

__device__ __forceinline__ int64_t warp_max(int64_t value) {
  constexpr uint32_t kSign = 0x80000000;
  const uint32_t upper = uint32_t(value >> 32) ^ kSign, top = warp_max(upper);
  return int64_t(uint64_t(top ^ kSign) << 32 | warp_max(upper == top ? uint32_t(value) : 0));
}

__device__ __forceinline__ int64_t warp_min(int64_t value) { return ~warp_max(~value); }

// The least interval that holds every lane's.
__device__ __forceinline__ Interval warp_hull(Interval own) {
  return {warp_min(own.low), warp_max(own.high)};
}

}  // namespace pymask::cuda
