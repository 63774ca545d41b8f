// One launch, and the two ways to run a block of it: from the source, or from nvcc's PTX.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>

#include "cuda_runtime.h"

namespace simulator {

constexpr size_t kMaxSharedBytes = 48 << 10, kMaxParameterBytes = 4096;
constexpr unsigned kLanes = 32;

using Random = std::minstd_rand;

// Both run the block at blockIdx, and throw std::runtime_error at what a GPU would not allow.
void run_source_block(const Launch& launch, Random& random);
void run_ptx_block(const Launch& launch, Random& random);

// Takes the warps of a block from barrier to barrier, each time in a new order. `advance(warp)`
// returns whether the warp has ended.
template <class Advance>
void run_warps(Random& random, Advance advance) {
  std::vector<unsigned> warps(blockDim.x / kLanes);
  std::iota(warps.begin(), warps.end(), 0);
  while (!warps.empty()) {
    std::shuffle(warps.begin(), warps.end(), random);
    warps.erase(std::remove_if(warps.begin(), warps.end(), advance), warps.end());
  }
}

}  // namespace simulator
