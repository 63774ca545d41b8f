// The ranks of core/tree_ranks.h, by a block for each sample and a thread for each node of a group.
//
// A parent comes before its children. So sizes are summed from the last group to the first, and
// entries from the first to the last. Inside a group, each round doubles how far a sum reaches.
#include "core/relations.h"
#include "cuda/launch.cuh"

namespace pymask::cuda {
namespace {

constexpr int kGroup = 256;
constexpr int kNone = -1;

struct Shared {
  int32_t sums[kGroup], links[kGroup];
  int32_t forest_size;
};

class Ranker {
 public:
  __device__ __forceinline__ Ranker(const TreeJob& job, int64_t sample)
      : job_(job), sample_(sample), nodes_(job.parents.length) {}

  // Until the last pass, kLast is a subtree's size and kEntry counts from the parent's.
  __device__ __forceinline__ void run() const {
    for (int64_t node = own_; node < nodes_; node += kGroup) {
      const int64_t parent = load(job_.parents, sample_, 0, node);
      rank(node, kParent) = 0 <= parent && parent < node ? parent : kNone;
      rank(node, kLast) = 1;
    }
    if (own_ == 0) shared_.forest_size = 0;
    const int groups = int(ceil_div(nodes_, kGroup));
    for (int group = groups - 1; group >= 0; --group) size_subtrees(group * kGroup);
    for (int group = 0; group < groups; ++group) place_subtrees(group * kGroup);
  }

 private:
  __device__ __forceinline__ int64_t& rank(int64_t node, TreeItem item) const {
    return job_.ranks[(sample_ * nodes_ + node) * kTreeItems + item];
  }

  // On entry, kLast counts a node itself and its subtrees in later groups.
  __device__ __forceinline__ void size_subtrees(int first) const {
    const int count = lesser(nodes_ - first, kGroup), node = first + own_;
    const bool exists = own_ < count;
    __syncthreads();
    const int parent = exists ? int(rank(node, kParent)) : kNone;
    int size = exists ? int(rank(node, kLast)) : 0;
    int taken = parent == kNone ? shared_.forest_size : int(rank(parent, kLast));

    int link = parent >= first ? parent - first : kNone;
    for (int reach = 1; reach < count; reach *= 2) {
      shared_.sums[own_] = 0, shared_.links[own_] = link;
      __syncthreads();
      if (link != kNone) {
        atomicAdd(&shared_.sums[link], size);
        link = shared_.links[link];
      }
      __syncthreads();
      size += shared_.sums[own_];
    }

    // Later siblings go first. Every thread reads the same word, which costs one access.
    shared_.sums[own_] = size, shared_.links[own_] = parent;
    __syncthreads();
    bool is_eldest = exists;
#pragma unroll 8
    for (int other = 0; other < count; ++other) {
      const bool is_sibling = shared_.links[other] == parent;
      taken += is_sibling && other > own_ ? shared_.sums[other] : 0;
      is_eldest &= !is_sibling || other >= own_;
    }
    if (exists) rank(node, kEntry) = taken, rank(node, kLast) = size;
    if (is_eldest && parent == kNone) shared_.forest_size = taken + size;
    if (is_eldest && parent != kNone && parent < first) rank(parent, kLast) = taken + size;
  }

  __device__ __forceinline__ void place_subtrees(int first) const {
    const int count = lesser(nodes_ - first, kGroup), node = first + own_;
    const bool exists = own_ < count;
    __syncthreads();
    const int parent = exists ? int(rank(node, kParent)) : kNone;
    int entry = exists ? int(rank(node, kEntry)) : 0;
    if (parent != kNone && parent < first) entry += int(rank(parent, kEntry));

    int link = parent >= first ? parent - first : kNone;
    for (int reach = 1; reach < count; reach *= 2) {
      shared_.sums[own_] = entry, shared_.links[own_] = link;
      __syncthreads();
      if (link != kNone) entry += shared_.sums[link], link = shared_.links[link];
      __syncthreads();
    }
    if (exists) rank(node, kEntry) = entry, rank(node, kLast) += entry - 1;
  }

  const TreeJob& job_;
  const int64_t sample_;
  const int nodes_, own_ = threadIdx.x;
  Shared& shared_ = *reinterpret_cast<Shared*>(shared_words);
};

__global__ void __launch_bounds__(kGroup, 1) tree_kernel(const __grid_constant__ TreeJob job) {
  if (block_index() < job.samples) Ranker(job, block_index()).run();
}

}  // namespace

void tree_ranks(const TreeJob& job, const Queue& queue) {
  launch_blocks(tree_kernel, job.samples, kGroup, sizeof(Shared), queue, job);
}

}  // namespace pymask::cuda
