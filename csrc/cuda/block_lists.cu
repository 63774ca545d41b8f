#include "core/bounds.h"
#include "cuda/warp.cuh"

namespace pymask::cuda {
namespace {

// A block takes up to 32 lines of a plane, a warp to each, and reads them in pieces of 256 tiles.
constexpr int kLines = kLanes, kPieceTiles = 256;
// The extra word puts a piece's lines on different banks.
constexpr int kPiecePitch = kPieceTiles + 4;

class Lines {
 public:
  __device__ __forceinline__ Lines(const ListJob& job, int64_t plane, int64_t first_line)
      : job_(job),
        start_(job.states + plane * job.plane_stride + first_line * job.line_stride),
        first_line_(first_line),
        count_(int(lesser<int64_t>(job.lines - first_line, kLines))) {}

  // Calls visit(tile, state) for this warp's line, 32 tiles at a time. Past the end, the state is
  // kEmpty. Pieces pass through shared memory, so that transposed lines too are read in order.
  template <class Visit>
  __device__ __forceinline__ void walk(Visit visit) const {
    uint8_t* const piece = reinterpret_cast<uint8_t*>(shared_words);
    const int lane = lane_index(), warp = threadIdx.x / kLanes;
    const bool transposed = job_.line_stride < job_.tile_stride;
    const int line = transposed ? lane : warp, first_tile = transposed ? warp : lane;
    const int tiles_at_once = transposed ? blockDim.x / kLanes : kLanes;
    for (int64_t first = 0; first < job_.length; first += kPieceTiles) {
      const int tiles = int(lesser<int64_t>(job_.length - first, kPieceTiles));
      __syncthreads();
      for (int tile = first_tile; tile < tiles && line < count_; tile += tiles_at_once) {
        piece[line * kPiecePitch + tile] =
            job_.padded(start_[line * job_.line_stride + (first + tile) * job_.tile_stride],
                        first_line_ + line, first + tile);
      }
      __syncthreads();
      for (int tile = lane; tile - lane < tiles && warp < count_; tile += kLanes) {
        visit(first + tile, tile < tiles ? piece[warp * kPiecePitch + tile] : uint8_t(kEmpty));
      }
    }
  }

 private:
  const ListJob& job_;
  const uint8_t* const start_;
  const int64_t first_line_;
  const int count_;
};

// One line's list of the tiles in one state, and after them the others.
struct List {
  TileState state;
  int32_t total = 0, listed = 0;

  __device__ __forceinline__ void count(int own) { total += __popc(lanes_where(own == state)); }

  __device__ __forceinline__ int64_t slot_for(int64_t tile, int own) {
    const uint32_t chosen = lanes_where(own == state);
    const int32_t before = listed + __popc(chosen & bits_below<uint32_t>(lane_index()));
    listed += __popc(chosen);
    return own == state ? before : total + tile - before;
  }
};

__global__ void __launch_bounds__(kLines* kLanes, 1)
    lists_kernel(const __grid_constant__ ListJob job) {
  const int64_t groups = ceil_div(job.lines, kLines), group = block_index();
  if (group >= job.planes * groups) return;
  const int64_t plane = group / groups, first_line = group % groups * kLines;
  const int64_t line = first_line + threadIdx.x / kLanes, flat_line = plane * job.lines + line;
  const Lines lines(job, plane, first_line);

  List partial{kPartial}, full{kFull};
  lines.walk([&](int64_t, int state) { partial.count(state), full.count(state); });
  if (line < job.lines && lane_index() == 0) {
    job.partial_counts[flat_line] = partial.total;
    job.full_counts[flat_line] = full.total;
  }
  lines.walk([&](int64_t tile, int state) {
    const int64_t mixed_slot = partial.slot_for(tile, state),
                  full_slot = full.slot_for(tile, state);
    if (tile >= job.length) return;
    job.partial_indices[flat_line * job.length + mixed_slot] = int32_t(tile);
    job.full_indices[flat_line * job.length + full_slot] = int32_t(tile);
  });
}

}  // namespace

void block_lists(const ListJob& job, const Queue& queue) {
  const int warps = int(lesser<int64_t>(job.lines, kLines));
  launch_blocks(lists_kernel, job.planes * ceil_div(job.lines, kLines), warps * kLanes,
                kLines * kPiecePitch, queue, job);
}

}  // namespace pymask::cuda
