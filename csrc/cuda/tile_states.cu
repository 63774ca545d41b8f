#include "cuda/tile_bounds.cuh"
#include "cuda/tile_formula.cuh"

namespace pymask::cuda {
namespace {

constexpr int kUsualTileColumns = 128;

// The whole warp evaluates one tile, until it has met both kinds of cell.
__device__ __forceinline__ int evaluate_tile(const Geometry& geometry, const Plane& plane,
                                             Span rows, Span columns, StackShape stack) {
  int state = 0;
  for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
    const int own_row = int(lesser(row + lane_index(), rows.end - 1));
    for (int64_t column = columns.begin; column < columns.end; column += stack.columns) {
      const int count = int(lesser<int64_t>(columns.end - column, stack.columns));
      state |= TileFormula(geometry, plane, own_row, int(column), count).evaluate(stack);
      if (state == kPartial) return state;
    }
  }
  return state;
}

// A warp for 32 tiles of one row. Each lane decides its own tile from bounds, where it can.
__global__ void __launch_bounds__(kThreadsPerBlock, 1)
    states_kernel(const __grid_constant__ DeviceProgram program, const TileJob job,
                  const TileBounds bounds, const StackShape stack) {
  const int64_t task = task_index(), warps_across = ceil_div(job.column_tiles, kLanes);
  const int64_t line = task / warps_across, first_tile = task % warps_across * kLanes;
  if (line >= program.planes() * job.row_tiles) return;
  const int64_t flat_plane = line / job.row_tiles, row_tile = line % job.row_tiles;
  const Plane plane = program.plane(flat_plane);
  const int lane = lane_index();
  const bool has_tile = first_tile + lane < job.column_tiles;
  int state = kEmpty;
  if (has_tile)
    state = bounds.decide(program, plane, flat_plane, row_tile, first_tile + lane, stack);
  for (uint32_t left = lanes_where(state == kPartial); left; left &= left - 1) {
    const int owner = __ffs(left) - 1;
    const int exact =
        evaluate_tile(program, plane, tile_span(row_tile, job.tile_rows, program.rows),
                      tile_span(first_tile + owner, job.tile_columns, program.columns), stack);
    if (lane == owner) state = exact;
  }
  if (has_tile) job.states[line * job.column_tiles + first_tile + lane] = uint8_t(state);
}

}  // namespace

void tile_states(const Program& program, const TileJob& job, const Queue& queue) {
  const DeviceProgram copy = to_device(program, queue);
  const StackShape stack = stack_for(program, kUsualTileColumns);
  launch(states_kernel, program.planes() * job.row_tiles * ceil_div(job.column_tiles, kLanes),
         stack.bytes(), queue, copy, job, bound_tiles(copy, job.tile_rows, job.tile_columns, queue),
         stack);
}

}  // namespace pymask::cuda
