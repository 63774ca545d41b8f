#include "../bounds.h"
#include "warp_formula.cuh"

namespace pymask::cuda {
namespace {

// Bounds are kept as [samples, row tiles + column tiles, steps].
PYMASK_SHARED int64_t bounded_tiles(const Program& program, const TileJob& job) {
  return program.samples * (job.row_tiles + job.column_tiles);
}

__device__ __forceinline__ Span tile_span(int64_t tile, int64_t size, const Axis& axis) {
  return {tile * size, lesser((tile + 1) * size, axis.length)};
}

__device__ __forceinline__ Interval from_lane(Interval interval, int lane) {
  return {__shfl_sync(kAllLanes, interval.low, lane), __shfl_sync(kAllLanes, interval.high, lane)};
}

// A warp for each tile of rows and each tile of columns.
__global__ void __launch_bounds__(kThreadsPerBlock, 1)
    bounds_kernel(const __grid_constant__ Program program, const TileJob job, Bounds* const all) {
  const int64_t task = task_index(), tiles = job.row_tiles + job.column_tiles;
  if (task >= bounded_tiles(program, job)) return;
  const int64_t sample = task / tiles, tile = task % tiles;
  const bool of_rows = tile < job.row_tiles;
  const Span span = of_rows ? tile_span(tile, job.tile_rows, program.rows)
                            : tile_span(tile - job.row_tiles, job.tile_columns, program.columns);
  const int lane = lane_index();
  for (int i = 0; i < program.step_count; ++i) {
    const Step& step = program.steps[i];
    if (step.relation == Relation::kMerge) continue;
    Bounds bounds;
    for (int64_t index = span.begin + lane; index < span.end; index += kLanes) {
      if (of_rows) {
        bounds.add_query(
            accepted_keys(program, step, sample, program.rows.position(sample, index)));
      } else {
        bounds.add_key(key_value(program, step, sample, program.columns.position(sample, index)));
      }
    }
    for (int gap = kLanes / 2; gap > 0; gap /= 2) {
      bounds.add({from_lane(bounds.hull, lane ^ gap), from_lane(bounds.core, lane ^ gap), true});
    }
    bounds.complete = !__any_sync(kAllLanes, !bounds.complete);
    if (lane == 0) all[task * program.step_count + i] = bounds;
  }
}

// The whole warp evaluates one tile, until it has met both kinds of cell.
__device__ __forceinline__ int evaluate_tile(const Program& program, int64_t sample, Span rows,
                                             Span columns) {
  const int lane = lane_index();
  int state = 0;
  for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
    const int64_t query = program.rows.position(sample, lesser(row + lane, rows.end - 1));
    for (int64_t column = columns.begin; column < columns.end; column += kLanes) {
      const Value key{program.columns.position(sample, column + lane), column + lane < columns.end};
      const uint32_t keys = bits_below<uint32_t>(columns.end - column);
      const uint32_t seen = keys_seen(program, sample, query, key) & keys;
      if (__any_sync(kAllLanes, seen != 0)) state |= kFull;
      if (__any_sync(kAllLanes, seen != keys)) state |= kEmpty;
      if (state == kMixed) return state;
    }
  }
  return state;
}

// A warp for 32 tiles of one row. Each lane decides its own tile from bounds, where it can.
__global__ void __launch_bounds__(kThreadsPerBlock, 1)
    states_kernel(const __grid_constant__ Program program, const TileJob job, Bounds* const all) {
  const int64_t task = task_index(), warps_across = ceil_div(job.column_tiles, kLanes);
  const int64_t line = task / warps_across, first_tile = task % warps_across * kLanes;
  if (line >= program.samples * job.row_tiles) return;
  const int64_t sample = line / job.row_tiles, row_tile = line % job.row_tiles;
  const int lane = lane_index(), steps = program.step_count;
  const bool has_tile = first_tile + lane < job.column_tiles;
  int state = kEmpty;
  if (has_tile) {
    const Bounds* bounds = all + sample * (job.row_tiles + job.column_tiles) * steps;
    SharedStack stack;
    state = classify(program, stack, bounds + row_tile * steps,
                     bounds + (job.row_tiles + first_tile + lane) * steps);
  }
  for (uint32_t left = __ballot_sync(kAllLanes, state == kMixed); left; left &= left - 1) {
    const int owner = __ffs(left) - 1;
    const int exact =
        evaluate_tile(program, sample, tile_span(row_tile, job.tile_rows, program.rows),
                      tile_span(first_tile + owner, job.tile_columns, program.columns));
    if (lane == owner) state = exact;
  }
  if (has_tile) job.states[line * job.column_tiles + first_tile + lane] = uint8_t(state);
}

}  // namespace

int64_t tile_scratch_bytes(const Program& program, const TileJob& job) {
  return bounded_tiles(program, job) * program.step_count * int64_t(sizeof(Bounds));
}

void tile_states(const Program& program, const TileJob& job, void* scratch, Stream stream) {
  Bounds* const bounds = static_cast<Bounds*>(scratch);
  launch(bounds_kernel, bounded_tiles(program, job), 0, stream, program, job, bounds);
  launch(states_kernel, program.samples * job.row_tiles * ceil_div(job.column_tiles, kLanes),
         SharedStack::words(program) * sizeof(uint32_t), stream, program, job, bounds);
}

}  // namespace pymask::cuda
