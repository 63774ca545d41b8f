// Where each token's document starts. A block takes a whole sample, so one launch is enough.
#include "cuda/warp.cuh"

namespace pymask::cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr int32_t kFree = -1;

// A hash table for each sample. A slot holds the least index so far of one id.
struct Slots {
  int32_t* all;
  int bits;  // a table has 2^bits slots, at least twice its ids

  PYMASK_SHARED int64_t count() const { return int64_t(1) << bits; }
  __device__ __forceinline__ int64_t first_for(int64_t id) const {
    return int64_t(uint64_t(id) * 0x9e3779b97f4a7c15 >> (64 - bits));  // Fibonacci hashing
  }
  __device__ __forceinline__ int64_t after(int64_t slot) const {
    return (slot + 1) & (count() - 1);
  }
};

__global__ void __launch_bounds__(kMostThreads, 1)
    first_indices_kernel(const __grid_constant__ StartJob job, const Slots slots) {
  const int64_t sample = block_index(), length = job.values.length;
  if (sample >= job.samples) return;
  const auto id_at = [&](int64_t index) { return load(job.values, sample, 0, index); };
  int32_t* const table = slots.all + sample * slots.count();
  for (int64_t slot = threadIdx.x; slot < slots.count(); slot += blockDim.x) table[slot] = kFree;
  __syncthreads();
  for (int64_t index = threadIdx.x; index < length; index += blockDim.x) {
    const int64_t id = id_at(index);
    if (index > 0 && id_at(index - 1) == id) continue;
    int64_t slot = slots.first_for(id);
    for (;; slot = slots.after(slot)) {
      const int32_t held = atomicCAS(&table[slot], kFree, int32_t(index));
      if (held == kFree || id_at(held) == id) break;
    }
    atomicMin(&table[slot], int32_t(index));
  }
  __syncthreads();
  for (int64_t index = threadIdx.x; index < length; index += blockDim.x) {
    const int64_t id = id_at(index);
    int64_t slot = slots.first_for(id);
    while (id_at(table[slot]) != id) slot = slots.after(slot);
    job.starts[sample * length + index] = table[slot];
  }
}

// Each warp takes one stretch. It first tells the others where the last run in that starts.
__global__ void __launch_bounds__(kMostThreads, 1)
    run_starts_kernel(const __grid_constant__ StartJob job, const int64_t stretch) {
  const int64_t sample = block_index(), length = job.values.length;
  if (sample >= job.samples) return;
  const int warp = threadIdx.x / kLanes, lane = lane_index();
  const auto starts_in_word = [&](int64_t first) {
    const int64_t index = first + lane;
    return lanes_where(
        0 < index && index < length &&
        !follows(load(job.values, sample, 0, index - 1), load(job.values, sample, 0, index)));
  };
  const int64_t begin = warp * stretch, end = begin + stretch;
  uint32_t latest = 0;
  for (int64_t first = end - kLanes; first >= begin && latest == 0; first -= kLanes) {
    if (const uint32_t starts = starts_in_word(first)) latest = first + bit_length(starts) - 1;
  }
  if (lane == 0) shared_words[warp] = latest;
  __syncthreads();
  latest = warp_max(lane < warp ? shared_words[lane] : 0);
  for (int64_t first = begin; first < end; first += kLanes) {
    const uint32_t starts = starts_in_word(first) & bits_below<uint32_t>(lane + 1);
    const uint32_t own = starts ? first + bit_length(starts) - 1 : latest;
    if (first + lane < length) job.starts[sample * length + first + lane] = int32_t(own);
    latest = __shfl_sync(kAllLanes, own, kLanes - 1);
  }
}

int warps_for(const StartJob& job) {
  return int(lesser<int64_t>(ceil_div(job.values.length, kLanes), kMostThreads / kLanes));
}

}  // namespace

void first_indices(const StartJob& job, const Queue& queue) {
  Slots slots{nullptr, bit_length(2 * int64_t(job.values.length) - 1)};
  slots.all = static_cast<int32_t*>(queue.allocate(job.samples * slots.count() * sizeof(int32_t)));
  launch_blocks(first_indices_kernel, job.samples, warps_for(job) * kLanes, 0, queue, job, slots);
}

void run_starts(const StartJob& job, const Queue& queue) {
  const int threads = warps_for(job) * kLanes;
  launch_blocks(run_starts_kernel, job.samples, threads, kLanes * sizeof(uint32_t), queue, job,
                ceil_div(job.values.length, threads) * kLanes);
}

}  // namespace pymask::cuda
