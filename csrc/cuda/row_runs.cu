#include "core/run_recorder.h"
#include "cuda/tile_bounds.cuh"
#include "cuda/tile_formula.cuh"

namespace pymask::cuda {
namespace {

constexpr int kTileColumns = 128;

// A warp for 32 rows, one to a lane. It decides 32 tiles at a time, then walks those not empty.
__global__ void __launch_bounds__(kThreadsPerBlock, 1)
    runs_kernel(const __grid_constant__ DeviceProgram program, const __grid_constant__ RunJob job,
                const TileBounds bounds, const StackShape stack) {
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
      state = bounds.decide(program, plane, flat_plane, row_tile, first_tile + lane, stack);
    }
    const uint32_t full = lanes_where(state == kFull);
    for (uint32_t left = lanes_where(state != kEmpty); left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      const Span tile = tile_span(first_tile + owner, stack.columns, program.columns);
      const int columns = int(tile.end - tile.begin);
      const TileState exact =
          full >> owner & 1
              ? kFull
              : TileFormula(program, plane, row, int(tile.begin), columns).evaluate(stack);
      if (has_row && exact == kFull) recorder.add(tile);
      if (!has_row || exact != kPartial) continue;
      for (int column = 0; column < columns; column += kLanes) {
        const uint32_t seen = bottom_row(stack, lane)[column / kLanes];
        recorder.add_bits(tile.begin + column, seen & ~bits_from(columns - column));
      }
    }
  }
  if (has_row) recorder.finish(program.columns.length);
}

}  // namespace

void row_runs(const Program& program, const RunJob& job, const Queue& queue) {
  const DeviceProgram copy = to_device(program, queue);
  const StackShape stack = stack_for(program, kTileColumns);
  const TileBounds bounds = bound_tiles(copy, kLanes, stack.columns, queue);
  launch(runs_kernel, program.planes() * bounds.row_tiles, stack.bytes(), queue, copy, job, bounds,
         stack);
}

}  // namespace pymask::cuda
