// Each test's bounds over every tile of rows and of columns, and what they decide.
#pragma once

#include "core/bounds.h"
#include "cuda/bit_stack.cuh"
#include "cuda/device_program.cuh"

namespace pymask::cuda {

__device__ __forceinline__ Span tile_span(int64_t tile, int64_t size, const Axis& axis) {
  return {tile * size, lesser((tile + 1) * size, axis.length)};
}

// What a scattered test's entries say of keys within `keys`.
__device__ __forceinline__ uint32_t scattered_verdict(const Geometry& geometry, const Plane& plane,
                                                      const Step& step, Span rows,
                                                      const Bounds& keys) {
  constexpr int64_t kMostItems = 8;  // wider than this, reading a table by lanes is slower
  if (keys.hull.empty()) return 0;
  const int items = plane.views[step.data].items;
  const int64_t first = block_of(keys.hull.low, step.key_block, items);
  const int64_t last = block_of(keys.hull.high, step.key_block, items);
  const bool is_table = step.relation == Relation::kTable;
  if (is_table && (first == kNoEntry || last == kNoEntry || last - first >= kMostItems))
    return kMay;
  bool may = false, must = keys.complete;
  int64_t previous = INT64_MIN;
  for (int64_t row = rows.begin; row < rows.end && (must || !may); ++row) {
    const int64_t entry = entry_of(plane, step, geometry.rows.token(plane.sample, row));
    if (entry == previous) continue;
    previous = entry;
    bool covers = is_table;
    for (int64_t item = is_table ? first : 0; item < (is_table ? last + 1 : items); ++item) {
      if (is_table) {
        const bool holds = entry != kNoEntry && plane.at(step.data, entry, item) != 0;
        may |= holds;
        covers &= holds;
      } else {
        const Interval range = listed_range(plane, step, entry, item);
        may |= range.meets(keys.hull);
        covers |= range.low <= keys.hull.low && keys.hull.high <= range.high;
      }
    }
    must &= covers;
  }
  return (may ? kMay : 0) | (must ? kMust : 0);
}

struct TileBounds {
  int64_t tile_rows, tile_columns, row_tiles, column_tiles;
  Bounds* all;  // [planes, row tiles + column tiles, most steps]

  __device__ __forceinline__ TileState decide(const DeviceProgram& program, const Plane& plane,
                                              int64_t flat_plane, int64_t row_tile,
                                              int64_t column_tile, StackShape shape) const {
    const int steps = program.layout.most_steps;
    const Bounds* own = all + flat_plane * (row_tiles + column_tiles) * steps;
    const Bounds *queries = own + row_tile * steps, *keys = own + (row_tiles + column_tile) * steps;
    // This lane's words of the bottom level and on are free, and outnumber the levels.
    BitRow stack = bottom_row(shape, lane_index());
    return classify(plane, stack, [&](int i) {
      const Step& step = plane.steps[i];
      if (!step.scattered) return verdict_of(step, queries[i], keys[i]);
      return scattered_verdict(program, plane, step, tile_span(row_tile, tile_rows, program.rows),
                               keys[i]);
    });
  }
};

// One launch.
TileBounds bound_tiles(const DeviceProgram& program, int64_t tile_rows, int64_t tile_columns,
                       const Queue& queue);

}  // namespace pymask::cuda
