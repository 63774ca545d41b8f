#include "core/bounds.h"
#include "cuda/launch.cuh"

namespace pymask::cuda {
namespace {

// Two warps for each line: one lists its mixed tiles, the other its full ones.
__global__ void __launch_bounds__(kThreadsPerBlock, 1) lists_kernel(const ListJob job) {
  const int64_t line = task_index() / 2;
  if (line >= job.planes * job.lines) return;
  const bool lists_full = task_index() % 2;
  const uint8_t* states = job.line(line);
  const int lane = lane_index();
  const auto wanted_from = [&](int64_t first) {
    const bool wanted = first + lane < job.length &&
                        states[(first + lane) * job.tile_stride] == (lists_full ? kFull : kMixed);
    return __ballot_sync(kAllLanes, wanted);
  };
  int32_t total = 0;
  for (int64_t first = 0; first < job.length; first += kLanes) total += __popc(wanted_from(first));
  if (lane == 0) (lists_full ? job.full_counts : job.mixed_counts)[line] = total;

  int32_t* indices = (lists_full ? job.full_indices : job.mixed_indices) + line * job.length;
  int64_t used = 0;
  for (int64_t first = 0; first < job.length; first += kLanes) {
    const uint32_t wanted = wanted_from(first);
    const int64_t tile = first + lane,
                  used_before = used + __popc(wanted & bits_below<uint32_t>(lane));
    const int64_t slot = wanted >> lane & 1 ? used_before : total + tile - used_before;
    if (tile < job.length) indices[slot] = int32_t(tile);
    used += __popc(wanted);
  }
}

}  // namespace

void block_lists(const ListJob& job, const Queue& queue) {
  launch(lists_kernel, 2 * job.planes * job.lines, 0, queue, job);
}

}  // namespace pymask::cuda
