// Cuts a dense mask into strips, one for each warp, so that nearly all stores are 16 bytes wide.
//
// Rows of odd length start at different offsets from a 16-byte boundary, but the offset repeats
// with a period of at most 16 rows. A strip takes rows one period apart, so each lane keeps the
// same keys in all of them. The cells before a row's first boundary and after its last go to an
// edge strip, which stores them one by one.
#pragma once

#include <numeric>

#include "cuda/device_program.cuh"

namespace pymask::cuda {

constexpr int kVectorBytes = 16;

struct StripLayout {
  int64_t tasks;
  uint32_t period, phases, rows_per_strip, strips_down, vector_strips, strips_across;
};

inline StripLayout lay_out_strips(const Program& program, const DenseJob& job, int max_rows) {
  // Taller strips spread their set-up further, but a large GPU needs thousands of warps.
  constexpr int64_t kWantedWarps = 4096, kMinRows = 8;
  const int64_t rows = program.rows.length, row_bytes = program.columns.length * job.width;
  const bool aligned = (reinterpret_cast<uintptr_t>(job.out) | job.sample_stride | job.head_stride |
                        job.row_stride | row_bytes) %
                           kVectorBytes ==
                       0;
  StripLayout layout;
  layout.period = kVectorBytes / std::gcd<int64_t>(job.row_stride, kVectorBytes);
  layout.phases = lesser<int64_t>(layout.period, rows);
  layout.vector_strips = ceil_div(row_bytes / kVectorBytes, kLanes);
  layout.strips_across = layout.vector_strips + !aligned;
  const int64_t warp_rows = program.planes() * rows * layout.strips_across;
  layout.rows_per_strip = lesser<int64_t>(greater(warp_rows / kWantedWarps, kMinRows), max_rows);
  layout.strips_down = ceil_div(ceil_div(rows, layout.period), layout.rows_per_strip);
  layout.tasks = program.planes() * layout.strips_down * layout.phases * layout.strips_across;
  return layout;
}

// A lane stores kCells cells of each row. The warp reads its keys as kCells words of 32, with
// neighbouring lanes on neighbouring keys.
struct Strip {
  Plane plane;
  int64_t first_row;
  int rows;
  bool is_edge;
  int64_t column;      // of this lane's first cell
  int64_t key_column;  // of this lane's key in word 0
  int64_t end;         // columns from here on are not this lane's
  char* target;        // of this lane's first cell in the first row
};

// Returns false for a warp that has nothing to write.
template <class Cell>
__device__ __forceinline__ bool find_strip(const DeviceProgram& program, const DenseJob& job,
                                           const StripLayout& layout, Strip& strip) {
  constexpr int kCells = kVectorBytes / sizeof(Cell);
  uint64_t task = task_index();
  if (task >= uint64_t(layout.tasks)) return false;
  const auto take = [&](uint32_t count) {
    const int64_t digit = task % count;
    task /= count;
    return digit;
  };
  const int64_t across = take(layout.strips_across), phase = take(layout.phases);
  strip.first_row = take(layout.strips_down) * layout.rows_per_strip * layout.period + phase;
  strip.plane = program.plane(task);
  if (strip.first_row >= program.rows.length) return false;
  const uint32_t rows_left = program.rows.length - strip.first_row;
  strip.rows = lesser((rows_left - 1) / layout.period + 1, layout.rows_per_strip);

  char* row = job.row(strip.plane, strip.first_row);
  const int64_t columns = program.columns.length;
  const int64_t head =
      lesser<int64_t>(-reinterpret_cast<uintptr_t>(row) % kVectorBytes / sizeof(Cell), columns);
  const int64_t tail = columns - (columns - head) % kCells;
  const int lane = lane_index();
  strip.is_edge = across == layout.vector_strips;
  if (strip.is_edge) {
    const bool at_head = lane < kLanes / 2;
    strip.column = strip.key_column = at_head ? lane : tail + lane - kLanes / 2;
    strip.end = at_head ? head : columns;
  } else {
    const int64_t first = head + across * kLanes * kCells;
    strip.column = first + lane * kCells;
    strip.key_column = first + lane;
    strip.end = tail;
  }
  strip.target = row + strip.column * int64_t(sizeof(Cell));
  return true;
}

// Stores one cell or one vector, the first cell from the lowest bit.
template <class Cell, int kCells>
__device__ __forceinline__ void store_cells(char* target, uint32_t seen, const DenseJob& job) {
  if constexpr (kCells == 1) {
    *reinterpret_cast<Cell*>(target) = Cell(seen & 1 ? job.seen : job.hidden);
  } else {
    // One-byte cells are bools. Wider ones are floats, and zero where seen.
    const auto word = [&](int i) -> uint32_t {
      if constexpr (sizeof(Cell) == 1) {
        return (seen >> 4 * i & 0xf) * 0x00204081 & 0x01010101;
      } else if constexpr (sizeof(Cell) == 2) {
        return ((~seen & 0xff) * 0x8001 >> 2 * i & 0x00010001) * uint16_t(job.hidden);
      } else if constexpr (sizeof(Cell) == 4) {
        return seen >> i & 1 ? 0 : uint32_t(job.hidden);
      } else {
        return seen >> i / 2 & 1 ? 0 : uint32_t(job.hidden >> i % 2 * 32);
      }
    };
    *reinterpret_cast<uint4*>(target) = make_uint4(word(0), word(1), word(2), word(3));
  }
}

}  // namespace pymask::cuda
