// Runs a block from the kernel's source, with a fiber for each thread. The threads go in a new
// order between any two warp operations, so a missing barrier changes the result.
#include <deque>

#include "fiber.h"
#include "launch.h"

namespace pymask::cuda {
alignas(16) uint32_t shared_words[simulator::kMaxSharedBytes / sizeof(uint32_t)];
}

namespace simulator {
namespace {

void thread_main();

struct Thread {
  Fiber fiber{thread_main};
  Meeting waits_at;
  uint64_t brought;
};

std::deque<Thread> threads;
uint64_t exchanged[1024];
const Launch* running;

void thread_main() {
  for (;;) {
    running->thread();
    meet(Meeting::kEnd, ~0u, 0);
  }
}

// Runs a warp to its end or to a barrier of the block. Returns where it stopped.
Meeting run_warp(unsigned warp, Random& random) {
  const unsigned first = warp * kLanes;
  for (;;) {
    // Any start and any odd step visit every lane, far faster than a shuffle.
    const unsigned start = random(), step = start / kLanes | 1;
    for (unsigned turn = 0; turn < kLanes; ++turn) {
      threadIdx.x = first + (start + turn * step) % kLanes;
      threads[threadIdx.x].fiber.resume();
    }
    const Meeting meeting = threads[first].waits_at;
    for (unsigned id = first; id < first + kLanes; ++id) {
      if (threads[id].waits_at != meeting || meeting == Meeting::kPartOfWarp) {
        threads.clear();  // they are stuck inside the kernel
        throw std::runtime_error("the lanes of a warp diverged at a warp operation");
      }
      exchanged[id] = threads[id].brought;
    }
    if (meeting == Meeting::kEnd || meeting == Meeting::kBlock) return meeting;
  }
}

}  // namespace

const uint64_t* meet(Meeting meeting, unsigned mask, uint64_t value) {
  threads[threadIdx.x].waits_at = mask == ~0u ? meeting : Meeting::kPartOfWarp;
  threads[threadIdx.x].brought = value;
  Fiber::yield();
  return &exchanged[threadIdx.x - threadIdx.x % kLanes];
}

void run_source_block(const Launch& launch, Random& random) {
  running = &launch;
  while (threads.size() < blockDim.x) threads.emplace_back();
  char* shared = reinterpret_cast<char*>(pymask::cuda::shared_words);
  const size_t shared_bytes = launch.config.dynamicSmemBytes;
  ASAN_UNPOISON_MEMORY_REGION(shared, shared_bytes);
  std::fill_n(shared, shared_bytes, char(random()));
  ASAN_POISON_MEMORY_REGION(shared + shared_bytes, kMaxSharedBytes - shared_bytes);
  run_warps(random, [&](unsigned warp) { return run_warp(warp, random) == Meeting::kEnd; });
}

}  // namespace simulator
