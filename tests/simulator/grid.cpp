// Runs a grid: blocks in a shuffled order, and each block's threads in a new order between any
// two warp operations. A missing barrier or a race between blocks then changes the result.
#include <algorithm>
#include <deque>
#include <mutex>
#include <numeric>
#include <random>

#include "controls.h"
#include "cuda_runtime.h"
#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

constexpr size_t kMaxSharedBytes = 48 << 10, kMaxParameterBytes = 4096;
constexpr unsigned kLanes = 32;

namespace pymask::cuda {
uint32_t shared_words[kMaxSharedBytes / sizeof(uint32_t)];
}

namespace simulator {
namespace {

void thread_main();

struct Thread {
  Fiber fiber{thread_main};
  bool finished = true;
  WarpOp op;
  uint64_t brought;
  std::vector<uintptr_t> vector_stores;
};

std::deque<Thread> threads;
uint64_t exchanged[1024];
const std::function<void()>* kernel;
std::string fault;

void thread_main() {
  for (;;) {
    (*kernel)();
    threads[threadIdx.x].finished = true;
    Fiber::yield();
  }
}

void count_stores() {
  for (unsigned id = 0; id < blockDim.x; ++id) {
    const auto& stores = threads[id].vector_stores;
    controls.vector_stores += stores.size();
    if (id % kLanes == 0) continue;
    const auto& neighbours = threads[id - 1].vector_stores;
    for (size_t i = 0; i < stores.size(); ++i) {
      controls.scattered_stores += i >= neighbours.size() || stores[i] != neighbours[i] + 16;
    }
  }
}

void run_block(size_t shared_bytes, std::minstd_rand& random) {
  char* shared = reinterpret_cast<char*>(pymask::cuda::shared_words);
  std::fill_n(shared, shared_bytes, char(random()));
  ASAN_POISON_MEMORY_REGION(shared + shared_bytes, kMaxSharedBytes - shared_bytes);
  std::vector<unsigned> live(blockDim.x);
  std::iota(live.begin(), live.end(), 0);
  for (const unsigned id : live) {
    threads[id].finished = false;
    threads[id].vector_stores.clear();
  }
  while (!live.empty()) {
    std::shuffle(live.begin(), live.end(), random);
    for (const unsigned id : live) {
      threadIdx.x = id;
      threads[id].fiber.resume();
    }
    for (const unsigned id : live) {
      const Thread &thread = threads[id], &lead = threads[id - id % kLanes];
      if (thread.finished != lead.finished || (!thread.finished && thread.op != lead.op)) {
        fault = "the lanes of a warp diverged at a warp operation";
      }
      exchanged[id] = thread.brought;
    }
    live.erase(
        std::remove_if(live.begin(), live.end(), [](auto id) { return threads[id].finished; }),
        live.end());
  }
  ASAN_UNPOISON_MEMORY_REGION(shared, kMaxSharedBytes);
  count_stores();
}

const char* broken_limit(const cudaLaunchConfig_t& config, size_t parameter_bytes) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) {
    return "the grid is outside CUDA's limits";
  }
  if (!block.x || block.x > 1024 || block.x % kLanes || block.y != 1 || block.z != 1) {
    return "a block must be one row of 1 to 32 whole warps";
  }
  if (config.dynamicSmemBytes > kMaxSharedBytes) return "too much shared memory";
  return parameter_bytes > kMaxParameterBytes ? "too many bytes of parameters" : nullptr;
}

}  // namespace

const uint64_t* exchange(WarpOp op, unsigned mask, uint64_t value) {
  if (mask != ~0u) fault = "only whole warps are simulated";
  threads[threadIdx.x].op = op;
  threads[threadIdx.x].brought = value;
  Fiber::yield();
  return &exchanged[threadIdx.x - threadIdx.x % kLanes];
}

void record_vector_store(const void* address) {
  const uintptr_t place = reinterpret_cast<uintptr_t>(address);
  if (place % 16) fault = "misaligned vector store";
  threads[threadIdx.x].vector_stores.push_back(place);
}

cudaError_t launch(const cudaLaunchConfig_t& config, size_t parameter_bytes,
                   const std::function<void()>& thread) {
  static std::mutex one_grid_at_a_time;
  const std::lock_guard lock(one_grid_at_a_time);
  record_event("launch on stream " + std::to_string(reinterpret_cast<uintptr_t>(config.stream)));
  const char* refusal =
      controls.launch_error ? "a planted error" : broken_limit(config, parameter_bytes);
  if (refusal) {
    set_failure(refusal);
    return cudaErrorInvalidConfiguration;
  }
  gridDim = config.gridDim, blockDim = config.blockDim, threadIdx = dim3(0, 0, 0);
  kernel = &thread;
  fault.clear();
  while (threads.size() < blockDim.x) threads.emplace_back();

  const int64_t count = int64_t(gridDim.x) * gridDim.y * gridDim.z;
  controls.blocks += count;
  const bool runs_all = controls.first_blocks == 0 && controls.last_blocks == 0;
  const int64_t head = runs_all ? count : std::min(count, controls.first_blocks);
  std::vector<int64_t> blocks(head);
  std::iota(blocks.begin(), blocks.end(), 0);
  for (int64_t block = std::max(head, count - controls.last_blocks); block < count; ++block) {
    blocks.push_back(block);
  }
  std::minstd_rand random(++controls.seed);
  std::shuffle(blocks.begin(), blocks.end(), random);
  for (const int64_t block : blocks) {
    blockIdx =
        dim3(block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y);
    run_block(config.dynamicSmemBytes, random);
  }
  set_failure(fault);
  return fault.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

}  // namespace simulator
