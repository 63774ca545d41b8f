// What each kernel is given. Jobs are validated, and not empty, before they get here.
#pragma once

#include <string>

#include "program.h"

namespace pymask {

// Writes [samples, rows, columns] cells. Strides are in bytes.
struct DenseJob {
  char* out;
  int64_t sample_stride, row_stride;
  uint64_t seen, hidden;  // the bits of a cell
  int width;
  bool unmask_empty_rows;

  PYMASK_SHARED char* row(int64_t sample, int64_t index) const {
    return out + sample * sample_stride + index * row_stride;
  }
};

// Writes a contiguous [samples, row_tiles, column_tiles] array of TileState.
struct TileJob {
  uint8_t* states;
  int64_t tile_rows, tile_columns, row_tiles, column_tiles;
};

// For each line of tile states, lists the tiles in one state and then the others, both ascending.
struct ListJob {
  const uint8_t* states;
  int64_t samples, lines, length, sample_stride, line_stride, tile_stride;
  int32_t *mixed_counts, *mixed_indices, *full_counts, *full_indices;

  PYMASK_SHARED const uint8_t* line(int64_t flat_line) const {
    return states + flat_line / lines * sample_stride + flat_line % lines * line_stride;
  }
};

// Writes contiguous [samples, 2, nodes] ranks.
struct TreeJob {
  View parents;
  int64_t samples;
  int64_t* ranks;
};

namespace cpu {
void dense(const Program& program, const DenseJob& job);
void tile_states(const Program& program, const TileJob& job);
void block_lists(const ListJob& job);
void tree_ranks(const TreeJob& job);
bool only_zeros_and_ones(const View& integers, int64_t samples);
bool all_nonzero(const View& view, int64_t samples, Span tokens);
}  // namespace cpu

namespace cuda {
using Stream = void*;
void dense(const Program& program, const DenseJob& job, Stream stream);
int64_t tile_scratch_bytes(const Program& program, const TileJob& job);
void tile_states(const Program& program, const TileJob& job, void* scratch, Stream stream);
void block_lists(const ListJob& job, Stream stream);
void tree_ranks(const TreeJob& job, Stream stream);
// Why the kernels cannot run on `device` and what to do about it, or "" if they can.
std::string problem(int device);
}  // namespace cuda

}  // namespace pymask
