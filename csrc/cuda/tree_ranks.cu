#include "core/tree_ranks.h"
#include "cuda/launch.cuh"

namespace pymask::cuda {
namespace {

// Draft trees are small and the walk is sequential, so one thread takes each sample.
__global__ void __launch_bounds__(kThreadsPerBlock, 1) tree_kernel(const TreeJob job) {
  const int64_t sample = task_index() * kLanes + lane_index();
  if (sample < job.samples) rank_tree(job, sample);
}

}  // namespace

void tree_ranks(const TreeJob& job, const Queue& queue) {
  launch(tree_kernel, ceil_div(job.samples, kLanes), 0, queue, job);
}

}  // namespace pymask::cuda
