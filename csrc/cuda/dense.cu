#include "cuda/device_program.cuh"
#include "cuda/tile_formula.cuh"
#include "cuda/tile_writer.cuh"

namespace pymask::cuda {
namespace {

// Six blocks on an SM cap a thread at 80 registers.
constexpr int kBlocksPerSm = 6;

// Cuts a mask into tiles of 32 rows, one for each warp.
struct Tiling {
  int64_t tiles;
  uint32_t down, across;
  StackShape stack;
  int overhang;    // the columns past a tile that its last vector may reach
  bool has_tails;  // whether rows may end between two boundaries
};

Tiling tiling_for(const Program& program, const DenseJob& job) {
  const int64_t columns = program.columns.length;
  const bool aligned = (reinterpret_cast<uintptr_t>(job.out) | job.sample_stride | job.head_stride |
                        job.row_stride) %
                           kVectorBytes ==
                       0;
  Tiling tiling;
  tiling.down = ceil_div(program.rows.length, kLanes);
  tiling.overhang = aligned ? 0 : kVectorBytes / job.width - 1;
  tiling.has_tails = !aligned || columns * job.width % kVectorBytes != 0;

  // Wider tiles spread their set-up further, but each SM needs many warps to hide its waits.
  const int64_t strips = program.planes() * tiling.down, sms = multiprocessors();
  const auto gives_warps = [&](int tile_bytes, int for_each_sm) {
    return strips * columns * job.width >= tile_bytes * for_each_sm * sms;
  };
  const int tile_bytes = gives_warps(1024, 24)  ? 1024
                         : gives_warps(512, 12) ? 512
                         : gives_warps(256, 6)  ? 256
                                                : 128;
  const int64_t to_cover = greater<int64_t>(columns - tiling.overhang, 1);
  int tile_columns = kLanes;
  while (tile_columns * job.width < tile_bytes && tile_columns < to_cover) tile_columns *= 2;
  tiling.stack = stack_for(program, tile_columns);
  tiling.across = ceil_div(to_cover, tiling.stack.columns);
  tiling.tiles = strips * tiling.across;
  return tiling;
}

__global__ void __launch_bounds__(kThreadsPerBlock, kBlocksPerSm)
    dense_kernel(const __grid_constant__ DeviceProgram program, const DenseJob job,
                 const Tiling tiling) {
  const uint64_t task = task_index();
  if (task >= uint64_t(tiling.tiles)) return;
  const uint64_t strip = task / tiling.across;
  const int first_row = strip % tiling.down * kLanes;
  const int first_column = task % tiling.across * tiling.stack.columns;
  const Plane plane = program.plane(strip / tiling.down);

  OutputTile tile;
  tile.rows = lesser(int(program.rows.length) - first_row, kLanes);
  tile.columns_left = int(program.columns.length) - first_column;
  tile.start = job.row(plane, first_row) + int64_t(first_column) * job.width;
  const int row = first_row + lesser(lane_index(), tile.rows - 1);
  const int columns = lesser(tile.columns_left, tiling.stack.columns + tiling.overhang);
  tile.state = TileFormula(program, plane, row, first_column, columns).evaluate(tiling.stack);
  __syncwarp();

  tile.has_head = tiling.overhang > 0 && first_column == 0;
  tile.has_tail = tiling.has_tails && columns == tile.columns_left;
  with_width(job.width, [&](auto cell) { write_tile<decltype(cell)>(job, tile, tiling.stack); });
}

// A warp for each row. It looks at the query's own key first, which nearly always settles it.
template <class Cell>
__global__ void __launch_bounds__(kThreadsPerBlock, kBlocksPerSm)
    unmask_kernel(const __grid_constant__ DeviceProgram program, const DenseJob job) {
  const int64_t task = task_index(), rows = program.rows.length, columns = program.columns.length;
  if (task >= program.planes() * rows) return;
  const Plane plane = program.plane(task / rows);
  const int64_t row = task % rows;
  Cell* cells = reinterpret_cast<Cell*>(job.row(plane, row));
  const Cell seen = Cell(job.seen);
  const uint64_t own = distance(program.columns.token(plane.sample, 0).position,
                                program.rows.token(plane.sample, row).position);
  if (own < uint64_t(columns) && cells[own] == seen) return;
  constexpr int kStretch = 8 * kLanes;
  for (int64_t first = 0; first < columns; first += kStretch) {
    bool found = false;
#pragma unroll
    for (int i = 0; i < kStretch; i += kLanes) {
      const int64_t column = first + i + lane_index();
      found |= column < columns && cells[column] == seen;
    }
    if (any_lane(found)) return;
  }
  __syncwarp();
  for (int64_t column = lane_index(); column < columns; column += kLanes) cells[column] = seen;
}

}  // namespace

void dense(const Program& program, const DenseJob& job, const Queue& queue) {
  const DeviceProgram copy = to_device(program, queue);
  const Tiling tiling = tiling_for(program, job);
  launch(dense_kernel, tiling.tiles, tiling.stack.bytes(), queue, copy, job, tiling);
  if (!job.unmask_empty_rows) return;
  with_width(job.width, [&](auto cell) {
    launch(unmask_kernel<decltype(cell)>, program.planes() * program.rows.length, 0, queue, copy,
           job);
  });
}

}  // namespace pymask::cuda
