#include "strips.cuh"
#include "warp_formula.cuh"

namespace pymask::cuda {
namespace {

constexpr int kMaxBandRows = 64;
// Eight blocks on an SM cap a thread at 64 registers.
constexpr int kBlocksPerSm = 8;

// Bit w says whether this lane's key in word w passes a test that ignores the query.
template <int kWords>
__device__ __forceinline__ uint32_t test_keys(const Program& program, const Step& step,
                                              int64_t sample, int64_t first_key) {
  if (step.relation == Relation::kValid) {
    const View& valid = program.views[step.data];
    // Unrolled for one width, so that many loads are in flight together.
    return with_width(valid.width, [&](auto type) {
      using Bits = decltype(type);
      const Bits magnitude = Bits(valid.magnitude_bits());
      uint32_t holds = 0;
#pragma unroll 8
      for (int word = 0; word < kWords; ++word) {
        const int64_t key = wrapping_add(first_key, word * kLanes);
        const Bits value = valid.holds(key) ? read<Bits>(valid.address(sample, key)) : 0;
        holds |= uint32_t((value & magnitude) != 0) << word;
      }
      return holds;
    });
  }
  const Interval accepted = always_accepted(program, step, sample);
  uint32_t holds = 0;
#pragma unroll 1
  for (int word = 0; word < kWords; ++word) {
    const Value key = coordinate(program, step, sample, wrapping_add(first_key, word * kLanes));
    holds |= uint32_t(key.present && accepted.contains(key.value)) << word;
  }
  return holds;
}

// Bit i says whether this lane's cell i passes every test that ignores the query.
template <int kCells>
__device__ __forceinline__ uint32_t open_keys(const Program& program, const Strip& strip) {
  const int64_t first_key = program.columns.position(strip.sample, strip.key_column);
  uint32_t by_word = kAllLanes;
#pragma unroll 1
  for (int i = 0; i < program.step_count; ++i) {
    const Step& step = program.steps[i];
    if (!step.ignores_query()) continue;
    const uint32_t holds = test_keys<kCells>(program, step, strip.sample, first_key);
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
__device__ __forceinline__ void write_band(const Program& program, const DenseJob& job, Band band,
                                           const Strip& strip, int period) {
  const uint32_t open = open_keys<kCells>(program, strip);
  if (strip.column >= strip.end) return;
  const int64_t key = program.columns.position(strip.sample, strip.column);
  const Interval window =
      around(program.rows.position(strip.sample, strip.first_row), band.left, band.right);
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
    band_kernel(const __grid_constant__ Program program, const DenseJob job,
                const StripLayout layout, const Band band) {
  Strip strip;
  if (!find_strip<Cell>(program, job, layout, strip)) return;
  if (strip.is_edge) {
    write_band<Cell, 1>(program, job, band, strip, layout.period);
  } else {
    write_band<Cell, kVectorBytes / sizeof(Cell)>(program, job, band, strip, layout.period);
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
    formula_kernel(const __grid_constant__ Program program, const DenseJob job,
                   const StripLayout layout) {
  constexpr int kCells = kVectorBytes / sizeof(Cell);
  Strip strip;
  if (!find_strip<Cell>(program, job, layout, strip)) return;
  const int lane = lane_index();
  uint32_t* bits = shared_words + SharedStack::words(program) + (threadIdx.x - lane) * kRowPitch;
  const int64_t query = program.rows.position(
      strip.sample, strip.first_row + lesser(lane, strip.rows - 1) * int64_t(layout.period));
#pragma unroll 1
  for (int word = 0; word < (strip.is_edge ? 1 : kCells); ++word) {
    const int64_t column = strip.key_column + word * kLanes;
    if (!__any_sync(kAllLanes, column < strip.end)) break;
    const Value key{program.columns.position(strip.sample, column), column < strip.end};
    bits[lane * kRowPitch + word] = keys_seen(program, strip.sample, query, key);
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
    unmask_kernel(const __grid_constant__ Program program, const DenseJob job) {
  const int64_t task = task_index(), rows = program.rows.length, columns = program.columns.length;
  if (task >= program.samples * rows) return;
  const int64_t sample = task / rows, row = task % rows;
  Cell* cells = reinterpret_cast<Cell*>(job.row(sample, row));
  const Cell seen = Cell(job.seen);
  const uint64_t own =
      distance(program.columns.position(sample, 0), program.rows.position(sample, row));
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
void launch_dense(const Program& program, const DenseJob& job, Stream stream) {
  Band band;
  if (!program.rows.listed && as_band(program, band)) {
    const StripLayout layout = lay_out_strips(program, job, kMaxBandRows);
    launch(band_kernel<Cell>, layout.tasks, 0, stream, program, job, layout, band);
  } else {
    const StripLayout layout = lay_out_strips(program, job, kLanes);
    const size_t words = SharedStack::words(program) + kThreadsPerBlock * kRowPitch;
    launch(formula_kernel<Cell>, layout.tasks, words * sizeof(uint32_t), stream, program, job,
           layout);
  }
  if (job.unmask_empty_rows) {
    launch(unmask_kernel<Cell>, program.samples * program.rows.length, 0, stream, program, job);
  }
}

}  // namespace

void dense(const Program& program, const DenseJob& job, Stream stream) {
  with_width(job.width, [&](auto cell) { launch_dense<decltype(cell)>(program, job, stream); });
}

}  // namespace pymask::cuda
