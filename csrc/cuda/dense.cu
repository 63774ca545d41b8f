#include "cuda/device_program.cuh"
#include "cuda/tile_formula.cuh"
#include "cuda/tile_writer.cuh"

namespace pymask::cuda {
namespace {

// Six blocks on an SM cap a thread at 80 registers.
constexpr int kBlocksPerSm = 6;

// Up to this size, a row is too short to pay for evaluating the whole formula on every tile.
constexpr int kShortRowBytes = 512, kMostTilesForAWarp = 8;

// Cuts a mask into tiles of 32 rows. A warp takes one, or in `band_kernel` several below each
// other.
struct Tiling {
  int64_t warps;
  uint32_t down, across;  // the warps of a plane
  int warp_rows;
  StackShape stack;
  int overhang;    // the columns past a tile that its last vector may reach
  bool has_tails;  // whether rows may end between two boundaries
};

bool suits_band_kernel(const Program& program, const DenseJob& job) {
  const Formula* formulas = reinterpret_cast<const Formula*>(program.tables);
  return program.columns.length * job.width <= kShortRowBytes && !program.rows.listed() &&
         !program.columns.listed() &&
         std::all_of(formulas, formulas + program.layout.formulas,
                     [](const Formula& formula) { return formula.has_one_band; });
}

Tiling tiling_for(const Program& program, const DenseJob& job, int most_tiles_for_a_warp) {
  const int64_t columns = program.columns.length;
  const bool aligned = (reinterpret_cast<uintptr_t>(job.out) | job.sample_stride | job.head_stride |
                        job.row_stride) %
                           kVectorBytes ==
                       0;
  Tiling tiling;
  tiling.overhang = aligned ? 0 : kVectorBytes / job.width - 1;
  tiling.has_tails = !aligned || columns * job.width % kVectorBytes != 0;

  // Wider tiles spread their set-up further, but each SM needs many warps to hide its waits.
  const int64_t strips = program.planes() * ceil_div(program.rows.length, kLanes),
                sms = multiprocessors();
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
  tiling.warp_rows = kLanes * std::clamp<int64_t>(strips / greater<int64_t>(24 * sms, 1), 1,
                                                  most_tiles_for_a_warp);
  tiling.down = ceil_div(program.rows.length, tiling.warp_rows);
  tiling.warps = program.planes() * tiling.down * tiling.across;
  return tiling;
}

// Where a warp's first tile lies.
struct Task {
  __device__ __forceinline__ Task(const DeviceProgram& program, const DenseJob& job,
                                  const Tiling& tiling, uint64_t index, int warp_rows) {
    const uint64_t strip = index / tiling.across;
    first_row = strip % tiling.down * warp_rows;
    first_column = index % tiling.across * tiling.stack.columns;
    plane = program.plane(strip / tiling.down);
    rows = lesser(int(program.rows.length) - first_row, warp_rows);
    tile.columns_left = int(program.columns.length) - first_column;
    tile.start = job.row(plane, first_row) + int64_t(first_column) * job.width;
    columns = lesser(tile.columns_left, tiling.stack.columns + tiling.overhang);
    tile.has_head = tiling.overhang > 0 && first_column == 0;
    tile.has_tail = tiling.has_tails && columns == tile.columns_left;
  }

  Plane plane;
  OutputTile tile;
  int first_row, first_column, rows, columns;
};

__global__ void __launch_bounds__(kThreadsPerBlock, kBlocksPerSm)
    dense_kernel(const __grid_constant__ DeviceProgram program, const DenseJob job,
                 const Tiling tiling) {
  if (task_index() >= tiling.warps) return;
  Task task(program, job, tiling, task_index(), kLanes);
  OutputTile& tile = task.tile;
  tile.rows = task.rows;
  const int row = task.first_row + lesser(lane_index(), tile.rows - 1);
  tile.state =
      TileFormula(program, task.plane, row, task.first_column, task.columns).evaluate(tiling.stack);
  __syncwarp();
  with_width(job.width, [&](auto cell) { write_tile<decltype(cell)>(job, tile, tiling.stack); });
}

// For short rows under one band. The keys are tested once, and the band then moves a column for
// each row.
__global__ void __launch_bounds__(kThreadsPerBlock, kBlocksPerSm)
    band_kernel(const __grid_constant__ DeviceProgram program, const DenseJob job,
                const Tiling tiling) {
  if (task_index() >= tiling.warps) return;
  Task task(program, job, tiling, task_index(), tiling.warp_rows);
  const int lane = lane_index(), words = (task.columns + kLanes - 1) / kLanes;
  const BitRow own_row = bottom_row(tiling.stack, lane);
  const TileState keys =
      TileFormula(program, task.plane, task.first_row, task.first_column, task.columns)
          .evaluate<true>(tiling.stack);
  const uint32_t open = keys == kPartial && lane < words ? own_row[lane]
                        : keys == kFull                  ? kAllLanes
                                                         : 0;

  // The first row's band, in columns from `kAhead` before the tile on, so that later rows find it
  // too.
  constexpr int kAhead = kMostTilesForAWarp * kLanes;
  const BandWidths band = task.plane.formula->band;
  const Interval seen =
      around(program.rows.token(task.plane.sample, task.first_row).position, band.left, band.right);
  const Span span = overlap(
      seen,
      wrapping_add(program.columns.token(task.plane.sample, task.first_column).position, -kAhead),
      kAhead + task.columns);
  int begin = int(span.begin) - kAhead + lane, end = int(span.end) - kAhead + lane;

  OutputTile& tile = task.tile;
  tile.state = kPartial;
  with_width(job.width, [&](auto cell) {
#pragma unroll 1
    for (int left = task.rows; left > 0; left -= kLanes, begin += kLanes, end += kLanes) {
#pragma unroll 4
      for (int word = 0; word < words; ++word) {
        const uint32_t in_band = bits_from(begin - word * kLanes) ^ bits_from(end - word * kLanes);
        own_row[word] = in_band & __shfl_sync(kAllLanes, open, word);
      }
      __syncwarp();
      tile.rows = lesser(left, kLanes);
      write_tile<decltype(cell)>(job, tile, tiling.stack);
      __syncwarp();
      if (left > kLanes) tile.start += kLanes * job.row_stride;
    }
  });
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
  const bool is_band = suits_band_kernel(program, job);
  const Tiling tiling = tiling_for(program, job, is_band ? kMostTilesForAWarp : 1);
  launch(is_band ? band_kernel : dense_kernel, tiling.warps, tiling.stack.bytes(), queue, copy, job,
         tiling);
  if (!job.unmask_empty_rows) return;
  with_width(job.width, [&](auto cell) {
    launch(unmask_kernel<decltype(cell)>, program.planes() * program.rows.length, 0, queue, copy,
           job);
  });
}

}  // namespace pymask::cuda
