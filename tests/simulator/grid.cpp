// Runs a grid within CUDA's limits. Blocks go in a shuffled order, so a race changes the result.
#include <mutex>

#include "controls.h"
#include "launch.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simulator {
namespace {

const char* broken_limit(const Launch& launch) {
  const dim3 grid = launch.config.gridDim, block = launch.config.blockDim;
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) {
    return "the grid is outside CUDA's limits";
  }
  if (!block.x || block.x > 1024 || block.x % kLanes || block.y != 1 || block.z != 1) {
    return "a block must be one row of 1 to 32 whole warps";
  }
  if (launch.config.dynamicSmemBytes > kMaxSharedBytes) return "too much shared memory";
  return launch.parameters.size() > kMaxParameterBytes ? "too many bytes of parameters" : nullptr;
}

std::vector<int64_t> blocks_to_run(int64_t count, Random& random) {
  const bool runs_all = controls.first_blocks == 0 && controls.last_blocks == 0;
  const int64_t head = runs_all ? count : std::min(count, controls.first_blocks);
  std::vector<int64_t> blocks(head);
  std::iota(blocks.begin(), blocks.end(), 0);
  for (int64_t block = std::max(head, count - controls.last_blocks); block < count; ++block) {
    blocks.push_back(block);
  }
  std::shuffle(blocks.begin(), blocks.end(), random);
  if (controls.sampled_blocks) {
    blocks.resize(std::min<size_t>(blocks.size(), controls.sampled_blocks));
  }
  return blocks;
}

}  // namespace

cudaError_t run(const Launch& launch) {
  static std::mutex one_grid_at_a_time;
  const std::lock_guard lock(one_grid_at_a_time);
  record_event("launch on stream " +
               std::to_string(reinterpret_cast<uintptr_t>(launch.config.stream)));
  if (const char* refusal = controls.launch_error ? "a planted error" : broken_limit(launch)) {
    set_failure(refusal);
    return cudaErrorInvalidConfiguration;
  }
  gridDim = launch.config.gridDim, blockDim = launch.config.blockDim, threadIdx = dim3(0, 0, 0);
  const int64_t count = int64_t(gridDim.x) * gridDim.y * gridDim.z;
  controls.blocks += count;
  Random random(++controls.seed);
  try {
    for (const int64_t block : blocks_to_run(count, random)) {
      blockIdx =
          dim3(block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y);
      (controls.runs_ptx ? run_ptx_block : run_source_block)(launch, random);
      ++controls.blocks_run;
    }
  } catch (const std::runtime_error& fault) {
    set_failure(fault.what());
    return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

}  // namespace simulator
