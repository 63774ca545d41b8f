// A warp turns a tile's bits into cells, nearly all of them in 16-byte stores.
//
// A row may start anywhere between two 16-byte boundaries. A tile stores the vectors that start in
// it, so it needs the bits of up to 15 columns past its end. The few cells before a row's first
// boundary and after its last are stored in narrower pieces.
#pragma once

#include "cuda/bit_stack.cuh"

namespace pymask::cuda {

constexpr int kVectorBytes = 16;

struct OutputTile {
  char* start;
  int rows;
  int columns_left;  // in the mask, from the tile's first on
  bool has_head, has_tail;
  TileState state;
};

// The first cell comes from the lowest bit. One-byte cells are bools; wider ones are floats, and
// zero where seen.
template <class Cell>
__device__ __forceinline__ uint4 vector_of(uint32_t seen, uint64_t hidden) {
  const auto word = [&](int i) -> uint32_t {
    if constexpr (sizeof(Cell) == 1) {
      return (seen >> 4 * i & 0xf) * 0x00204081 & 0x01010101;
    } else if constexpr (sizeof(Cell) == 2) {
      return ((~seen & 0xff) * 0x8001 >> 2 * i & 0x00010001) * uint16_t(hidden);
    } else if constexpr (sizeof(Cell) == 4) {
      return seen >> i & 1 ? 0 : uint32_t(hidden);
    } else {
      return seen >> i / 2 & 1 ? 0 : uint32_t(hidden >> i % 2 * 32);
    }
  };
  return make_uint4(word(0), word(1), word(2), word(3));
}

__device__ __forceinline__ uint32_t low_address(const void* place) {
  return uint32_t(reinterpret_cast<uintptr_t>(place));
}

__device__ __forceinline__ uint4* vector_around(size_t place) {
  return static_cast<uint4*>(__cvta_global_to_generic(place & -size_t(kVectorBytes)));
}

// Neighbouring lanes take neighbouring vectors, of several rows if the tile is narrow.
// `bits_at(words, shift)` gives a row's bits from `shift` on.
template <class Cell, class Bits>
__device__ __forceinline__ void write_vectors(const DenseJob& job, const OutputTile& tile,
                                              StackShape shape, Bits bits_at) {
  constexpr uint32_t kCells = kVectorBytes / sizeof(Cell);
  const uint32_t lanes_across = lesser<uint32_t>(shape.columns / kCells, kLanes);
  const int log_across = __popc(lanes_across - 1), rows_at_once = kLanes >> log_across;
  const int first_row = lane_index() >> log_across;
  const int own_rows = ((tile.rows - first_row) * int(lanes_across) + kLanes - 1) / kLanes;
  const int64_t stride = rows_at_once * job.row_stride;
  const int last_column = lesser<int>(shape.columns, tile.columns_left) - kCells;
#pragma unroll 1
  for (int column = (lane_index() & (lanes_across - 1)) * kCells; column <= last_column;
       column += kLanes * kCells) {
    const uint32_t room = tile.columns_left - column - kCells;
    // The lane's vector starts at the last boundary up to here.
    size_t place = __cvta_generic_to_global(tile.start + first_row * job.row_stride) +
                   (column * uint32_t(sizeof(Cell)) + kVectorBytes - 1);
    BitRow words = bottom_row(shape, first_row).from(column);
#pragma unroll 4
    for (int left = own_rows; left > 0; --left, place += stride, words.start += rows_at_once) {
      const uint32_t skipped = ~uint32_t(place) % kVectorBytes / uint32_t(sizeof(Cell));
      const uint4 vector = vector_of<Cell>(bits_at(words, column + skipped), job.hidden);
      if (skipped <= room) *vector_around(place) = vector;
    }
  }
}

// Fewer than 16 bytes that cross no boundary, in the widest pieces that their alignment allows.
template <class Cell>
__device__ __forceinline__ void write_scrap(const DenseJob& job, char* place, uint32_t bytes,
                                            uint32_t bits) {
  const auto store = [&](auto piece, bool is_wanted) {
    using Piece = decltype(piece);
    if (sizeof(Piece) < sizeof(Cell) || !is_wanted || bytes < sizeof(Piece)) return;
    const uint4 vector = vector_of<Cell>(bits, job.hidden);
    *reinterpret_cast<Piece*>(place) = Piece(uint64_t(vector.y) << 32 | vector.x);
    place += sizeof(Piece), bytes -= sizeof(Piece), bits >>= sizeof(Piece) / sizeof(Cell);
  };
  store(uint8_t{}, low_address(place) & 1);
  store(uint16_t{}, low_address(place) & 2);
  store(uint32_t{}, low_address(place) & 4);
  store(uint64_t{}, true);
  store(uint32_t{}, true);
  store(uint16_t{}, true);
  store(uint8_t{}, true);
}

template <class Cell>
__device__ __forceinline__ void write_tile(const DenseJob& job, const OutputTile& tile,
                                           StackShape shape) {
  const uint32_t same_bits = tile.state == kFull ? kAllLanes : 0;
  if (tile.state == kPartial) {
    write_vectors<Cell>(job, tile, shape, [](BitRow words, uint32_t shift) {
      return __funnelshift_r(words[0], words[1], shift);
    });
  } else {
    write_vectors<Cell>(job, tile, shape, [&](BitRow, uint32_t) { return same_bits; });
  }

  if (!(tile.has_head || tile.has_tail) || lane_index() >= tile.rows) return;
  Cell* const cells = reinterpret_cast<Cell*>(tile.start + lane_index() * job.row_stride);
  const auto write_cells = [&](uint32_t first, uint32_t count) {
    const BitRow words = bottom_row(shape, lane_index()).from(first);
    // The tile's last word has none after it.
    const uint32_t next = first % kLanes + count > kLanes ? words[1] : 0;
    const uint32_t bits =
        tile.state == kPartial ? __funnelshift_r(words[0], next, first) : same_bits;
    write_scrap<Cell>(job, reinterpret_cast<char*>(cells + first), count * sizeof(Cell), bits);
  };
  const uint32_t columns = tile.columns_left;
  const uint32_t head =
      lesser<uint32_t>(-low_address(cells) % kVectorBytes / sizeof(Cell), columns);
  const uint32_t tail = (columns - head) % (kVectorBytes / sizeof(Cell));
  if (tile.has_head) write_cells(0, head);
  if (tile.has_tail && tail > 0) write_cells(columns - tail, tail);
}

}  // namespace pymask::cuda
