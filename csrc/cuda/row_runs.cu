#include "core/run_recorder.h"
#include "cuda/tile_bounds.cuh"

namespace pymask::cuda {
namespace {

constexpr int64_t kTileColumns = 128;

// A warp for 32 rows, one to a lane. It decides 32 tiles at a time, then walks those not empty.
__global__ void __launch_bounds__(kThreadsPerBlock, 1)
    runs_kernel(const __grid_constant__ DeviceProgram program, const __grid_constant__ RunJob job,
                const TileBounds bounds) {
  const int64_t task = task_index(), rows = program.rows.length;
  if (task >= program.planes() * bounds.row_tiles) return;
  const int64_t flat_plane = task / bounds.row_tiles, row_tile = task % bounds.row_tiles;
  const Plane plane = program.plane(flat_plane);
  const int lane = lane_index();
  const bool has_row = row_tile * kLanes + lane < rows;
  const int row = lesser(row_tile * kLanes + lane, rows - 1);
  RunRecorder recorder(job, flat_plane * rows + row);
  for (int64_t first_tile = 0; first_tile < bounds.column_tiles; first_tile += kLanes) {
    int state = kEmpty;
    if (first_tile + lane < bounds.column_tiles) {
      state = bounds.decide(program, plane, flat_plane, row_tile, first_tile + lane);
    }
    const uint32_t full = __ballot_sync(kAllLanes, state == kFull);
    for (uint32_t left = __ballot_sync(kAllLanes, state != kEmpty); left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      const Span tile = tile_span(first_tile + owner, kTileColumns, program.columns);
      if (full >> owner & 1) {
        if (has_row) recorder.add(tile);
        continue;
      }
      for (int64_t column = tile.begin; column < tile.end; column += kLanes) {
        const uint32_t seen = keys_seen(program, plane, row, column + lane);
        if (has_row) recorder.add_bits(column, seen & bits_below<uint32_t>(tile.end - column));
      }
    }
  }
  if (has_row) recorder.finish(program.columns.length);
}

}  // namespace

void row_runs(const Program& program, const RunJob& job, const Queue& queue) {
  const DeviceProgram copy = to_device(program, queue);
  const TileBounds bounds = bound_tiles(copy, kLanes, kTileColumns, queue);
  launch(runs_kernel, program.planes() * bounds.row_tiles,
         SharedStack::words(program.layout) * sizeof(uint32_t), queue, copy, job, bounds);
}

}  // namespace pymask::cuda
