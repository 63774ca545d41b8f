#include "cuda/tile_bounds.cuh"

namespace pymask::cuda {
namespace {

// A warp for each tile of rows and each tile of columns.
__global__ void __launch_bounds__(kThreadsPerBlock, 1)
    bounds_kernel(const __grid_constant__ DeviceProgram program, const TileBounds job) {
  const int64_t task = task_index(), tiles = job.row_tiles + job.column_tiles;
  if (task >= program.planes() * tiles) return;
  const Plane plane = program.plane(task / tiles);
  const int64_t tile = task % tiles;
  const bool of_rows = tile < job.row_tiles;
  const Span span = of_rows ? tile_span(tile, job.tile_rows, program.rows)
                            : tile_span(tile - job.row_tiles, job.tile_columns, program.columns);
  const int lane = lane_index();
  for (int i = 0; i < plane.step_count(); ++i) {
    const Step& step = plane.steps[i];
    if (step.relation == Relation::kMerge) continue;
    Bounds bounds;
    for (int64_t index = span.begin + lane; index < span.end; index += kLanes) {
      bounds.add(of_rows ? query_side(plane, step, program.rows.token(plane.sample, index))
                         : key_side(plane, step, program.columns.token(plane.sample, index)));
    }
    bounds = {warp_hull(bounds.hull),
              {warp_max(bounds.core.low), warp_min(bounds.core.high)},
              !any_lane(!bounds.complete)};
    if (lane == 0) job.all[task * program.layout.most_steps + i] = bounds;
  }
}

}  // namespace

TileBounds bound_tiles(const DeviceProgram& program, int64_t tile_rows, int64_t tile_columns,
                       const Queue& queue) {
  TileBounds job{tile_rows, tile_columns, ceil_div(program.rows.length, tile_rows),
                 ceil_div(program.columns.length, tile_columns), nullptr};
  const int64_t tasks = program.planes() * (job.row_tiles + job.column_tiles);
  job.all =
      static_cast<Bounds*>(queue.allocate(tasks * program.layout.most_steps * sizeof(Bounds)));
  launch(bounds_kernel, tasks, 0, queue, program, job);
  return job;
}

}  // namespace pymask::cuda
