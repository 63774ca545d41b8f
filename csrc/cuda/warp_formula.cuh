// A warp evaluates a formula on 32 x 32 cells: each lane brings one query and one key.
#pragma once

#include "launch.cuh"

namespace pymask::cuda {

extern __shared__ uint32_t shared_words[];

// The evaluation stack is indexed at run time, which in registers would spill to local memory.
struct SharedStack {
  static __host__ __device__ int words(const Program& program) {
    return program.stack_depth * kThreadsPerBlock;
  }
  __device__ uint32_t& operator[](int depth) const {
    return shared_words[depth * kThreadsPerBlock + threadIdx.x];
  }
};

// Bit i says whether lane i's key lies in this lane's interval.
__device__ __forceinline__ uint32_t keys_within(Interval accepted, Value key) {
  const uint32_t present = __ballot_sync(kAllLanes, key.present);
  if (present == 0) return 0;
  const int lead = __ffs(present) - 1;
  const int64_t first = __shfl_sync(kAllLanes, key.value, lead);
  // Ids are mostly equal and positions count up. Neither needs 32 comparisons.
  if (!__any_sync(kAllLanes, key.present && key.value != first)) {
    return accepted.contains(first) ? present : 0;
  }
  const bool counts_up =
      key.value >= first && distance(first, key.value) == uint64_t(lane_index() - lead);
  if (!__any_sync(kAllLanes, key.present && !counts_up)) {
    return present & bits_of<uint32_t>(overlap(accepted, first, kLanes)) << lead;
  }
  uint32_t bits = 0;
#pragma unroll 4
  for (int lane = 0; lane < kLanes; ++lane) {
    bits |= uint32_t(accepted.contains(__shfl_sync(kAllLanes, key.value, lane))) << lane;
  }
  return present & bits;
}

// Bit i says whether this lane's query sees lane i's key. It is arbitrary for a key not present.
__device__ __forceinline__ uint32_t keys_seen(const Program& program, int64_t sample, int64_t query,
                                              Value key_position) {
  SharedStack stack;
  return evaluate(program, stack, [&](int i) {
    const Step& step = program.steps[i];
    Value key = key_value(program, step, sample, key_position.value);
    key.present = key.present && key_position.present;
    const uint32_t holds = keys_within(accepted_keys(program, step, sample, query), key);
    return step.negate ? ~holds : holds;
  });
}

}  // namespace pymask::cuda
