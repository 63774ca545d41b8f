// What each kernel is given. Jobs are validated, and not empty, before a kernel gets them.
#pragma once

#include "core/bounds.h"

namespace pymask {

// Writes [samples, heads, rows, columns] cells. Strides are in bytes.
struct DenseJob {
  char* out;
  int64_t sample_stride, head_stride, row_stride;
  uint64_t seen, hidden;  // the bits of a cell
  int width;
  bool unmask_empty_rows;

  PYMASK_SHARED char* row(const Plane& plane, int64_t index) const {
    return out + plane.sample * sample_stride + plane.head * head_stride + index * row_stride;
  }
};

// Writes a contiguous [planes, row_tiles, column_tiles] array of TileState.
struct TileJob {
  uint8_t* states;
  int64_t tile_rows, tile_columns, row_tiles, column_tiles;
};

// For each line of tile states, lists the tiles in one state and then the others, both ascending.
struct ListJob {
  const uint8_t* states;
  int64_t planes, lines, length, plane_stride, line_stride, tile_stride;
  bool last_line_is_ragged, last_tile_is_ragged;
  int32_t *partial_counts, *partial_indices, *full_counts, *full_indices;

  // FlexAttention counts the cells past a ragged end as hidden.
  PYMASK_SHARED uint8_t padded(uint8_t state, int64_t line, int64_t tile) const {
    const bool is_ragged =
        (last_line_is_ragged && line == lines - 1) || (last_tile_is_ragged && tile == length - 1);
    return is_ragged ? state | kEmpty : state;
  }

  PYMASK_SHARED const uint8_t* line(int64_t flat_line) const {
    return states + flat_line / lines * plane_stride + flat_line % lines * line_stride;
  }
};

// For each row of each plane: how many keys it sees, in how many runs, and the first `slots` runs.
struct RunJob {
  int64_t* keys;
  int32_t *runs, *starts, *ends;
  int64_t slots;
};

// Writes contiguous [samples, nodes, kTreeItems] ranks.
struct TreeJob {
  View parents;
  int64_t samples;
  int64_t* ranks;
};

// Writes contiguous [samples, length] indices: for each token, that of its document's first.
struct StartJob {
  View values;  // ids, or position ids
  int64_t samples;
  int32_t* starts;
};

}  // namespace pymask
