#include "cuda/strips.cuh"
#include "cuda/warp_formula.cuh"

namespace pymask::cuda {
namespace {

constexpr int kMaxBandRows = 64;
// Eight blocks on an SM cap a thread at 64 registers.
constexpr int kBlocksPerSm = 8;

// Bit w says whether this lane's key in word w passes a test that ignores the query.
template <int kWords>
__device__ __forceinline__ uint32_t test_keys(const Plane& plane, const Step& step, Token first) {
  if (step.relation == Relation::kKeyFlag) {
    const View& valid = plane.views[step.key.view];
    const char* const start = valid.start(plane.sample, plane.head);
    const int64_t place = step.key.reads == Reads::kAtIndex ? first.index : first.position;
    // Unrolled for one width, so that many loads are in flight together.
    return with_width(valid.width, [&](auto type) {
      using Bits = decltype(type);
      const Bits magnitude = Bits(valid.magnitude_bits());
      uint32_t holds = 0;
#pragma unroll 4
      for (int word = 0; word < kWords; ++word) {
        const int64_t key = wrapping_add(place, word * kLanes);
        const Bits value = valid.holds(key) ? read<Bits>(start + key * valid.token_stride) : 0;
        holds |= uint32_t((value & magnitude) != 0) << word;
      }
      return holds;
    });
  }
  const Interval accepted = query_side(plane, step, Token{});
  uint32_t holds = 0;
#pragma unroll 1
  for (int word = 0; word < kWords; ++word) {
    const Token token{wrapping_add(first.position, word * kLanes), first.index + word * kLanes};
    const Value key = value_of(plane, step.key, token);
    holds |= uint32_t(key.present && accepted.contains(key.value)) << word;
  }
  return holds;
}

// Bit i says whether this lane's cell i passes every test that ignores the query.
template <int kCells>
__device__ __forceinline__ uint32_t open_keys(const Geometry& geometry, const Strip& strip) {
  const Plane& plane = strip.plane;
  const Token first = geometry.columns.token(plane.sample, strip.key_column);
  uint32_t by_word = kAllLanes;
#pragma unroll 1
  for (int i = 0; i < plane.step_count(); ++i) {
    const Step& step = plane.steps[i];
    if (!step.ignores_query) continue;
    const uint32_t holds = test_keys<kCells>(plane, step, first);
    by_word &= step.negate ? ~holds : holds;
  }
  const int first_cell = lane_index() * kCells;
  uint32_t mine = 0;
#pragma unroll
  for (int word = 0; word < kCells; ++word) {
    const uint32_t bits = __ballot_sync(kAllLanes, by_word >> word & 1);
    if (word == first_cell / kLanes) mine = bits;
  }
  return mine >> first_cell % kLanes;
}

// value - origin, cut off further away than a strip's rows can move it.
__device__ __forceinline__ int near_difference(int64_t value, int64_t origin) {
  constexpr uint64_t kFar = 2 * kMaxBandRows * kVectorBytes;
  return value < origin ? -int(lesser(distance(value, origin), kFar))
                        : int(lesser(distance(origin, value), kFar));
}

template <class Cell, int kCells>
__device__ __forceinline__ void write_band(const Geometry& program, const DenseJob& job,
                                           const Strip& strip, int period) {
  const uint32_t open = open_keys<kCells>(program, strip);
  if (strip.column >= strip.end) return;
  const Band band = strip.plane.formula->band;
  const int64_t key = program.columns.token(strip.plane.sample, strip.column).position;
  const int64_t query = program.rows.token(strip.plane.sample, strip.first_row).position;
  const Interval window = around(query, band.left, band.right);
  int begin = near_difference(window.low, key), end = near_difference(window.high, key) + 1;
  const auto from = [](int cell) { return kAllLanes << lesser(greater(cell, 0), kCells); };
  const int64_t stride = job.row_stride * period;
  char* target = strip.target;
#pragma unroll 4
  for (int row = 0; row < strip.rows; ++row, target += stride, begin += period, end += period) {
    store_cells<Cell, kCells>(target, open & from(begin) & ~from(end), job);
  }
}

template <class Cell>
__global__ void __launch_bounds__(kThreadsPerBlock, kBlocksPerSm)
    band_kernel(const __grid_constant__ DeviceProgram program, const DenseJob job,
                const StripLayout layout) {
  Strip strip;
  if (!find_strip<Cell>(program, job, layout, strip)) return;
  if (strip.is_edge) {
    write_band<Cell, 1>(program, job, strip, layout.period);
  } else {
    write_band<Cell, kVectorBytes / sizeof(Cell)>(program, job, strip, layout.period);
  }
}

// Words of a strip's row in shared memory. An odd number keeps the lanes on different banks.
constexpr int kRowPitch = kVectorBytes + 1;

template <class Cell, int kCells>
__device__ __forceinline__ void expand_rows(const DenseJob& job, const Strip& strip, int period,
                                            const uint32_t* bits) {
  const int first_cell = lane_index() * kCells;
  const int64_t stride = job.row_stride * period;
  char* target = strip.target;
  for (int row = 0; row < strip.rows; ++row, target += stride) {
    const uint32_t word = bits[row * kRowPitch + first_cell / kLanes];
    store_cells<Cell, kCells>(target, word >> first_cell % kLanes, job);
  }
}

// Each lane works out the bits of one row, then all lanes store each row together.
template <class Cell>
__global__ void __launch_bounds__(kThreadsPerBlock, kBlocksPerSm)
    formula_kernel(const __grid_constant__ DeviceProgram program, const DenseJob job,
                   const StripLayout layout) {
  constexpr int kCells = kVectorBytes / sizeof(Cell);
  Strip strip;
  if (!find_strip<Cell>(program, job, layout, strip)) return;
  const int lane = lane_index();
  uint32_t* bits =
      shared_words + SharedStack::words(program.layout) + (threadIdx.x - lane) * kRowPitch;
  const int row = strip.first_row + lesser(lane, strip.rows - 1) * layout.period;
#pragma unroll 1
  for (int word = 0; word < (strip.is_edge ? 1 : kCells); ++word) {
    const int64_t column = strip.key_column + word * kLanes;
    if (!__any_sync(kAllLanes, column < strip.end)) break;
    bits[lane * kRowPitch + word] = keys_seen(program, strip.plane, row, column);
  }
  __syncwarp();
  if (strip.column >= strip.end) return;
  if (strip.is_edge) {
    expand_rows<Cell, 1>(job, strip, layout.period, bits);
  } else {
    expand_rows<Cell, kCells>(job, strip, layout.period, bits);
  }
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
    if (__any_sync(kAllLanes, found)) return;
  }
  __syncwarp();
  for (int64_t column = lane_index(); column < columns; column += kLanes) cells[column] = seen;
}

template <class Cell>
void launch_dense(const Program& program, const DenseJob& job, const Queue& queue) {
  const DeviceProgram copy = to_device(program, queue);
  if (!program.rows.listed() && !program.columns.listed() && program.only_bands()) {
    const StripLayout layout = lay_out_strips(program, job, kMaxBandRows);
    launch(band_kernel<Cell>, layout.tasks, 0, queue, copy, job, layout);
  } else {
    const StripLayout layout = lay_out_strips(program, job, kLanes);
    const size_t words = SharedStack::words(program.layout) + kThreadsPerBlock * kRowPitch;
    launch(formula_kernel<Cell>, layout.tasks, words * sizeof(uint32_t), queue, copy, job, layout);
  }
  if (job.unmask_empty_rows) {
    launch(unmask_kernel<Cell>, program.planes() * program.rows.length, 0, queue, copy, job);
  }
}

}  // namespace

void dense(const Program& program, const DenseJob& job, const Queue& queue) {
  with_width(job.width, [&](auto cell) { launch_dense<decltype(cell)>(program, job, queue); });
}

}  // namespace pymask::cuda
