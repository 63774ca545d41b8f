// Writes the cells of one dense row, from runs or from bits.
#pragma once

#include <type_traits>

#include "core/jobs.h"

namespace pymask::cpu {

template <class Cell>
class RowWriter {
 public:
  RowWriter(const DenseJob& job, const Plane& plane, int64_t row)
      : row_(job.row(plane, row)), seen_(Cell(job.seen)), hidden_(Cell(job.hidden)) {}

  void fill(Span cells, bool seen) const {
    const Cell cell = seen ? seen_ : hidden_;
    char* next = address(cells.begin);
    char* const end = address(cells.end);
    if (end - next < kVectorBytes) {
      for (; next < end; next += sizeof(Cell)) std::memcpy(next, &cell, sizeof(Cell));
      return;
    }
    // The first and last stores overlap their neighbours, so that those between are aligned.
    const Vector vector = Vector{} + cell;
    std::memcpy(next, &vector, kVectorBytes);
    next += -reinterpret_cast<uintptr_t>(next) % kVectorBytes / sizeof(Cell) * sizeof(Cell);
    for (; end - next > 2 * kVectorBytes; next += 2 * kVectorBytes) {
      std::memcpy(next, &vector, kVectorBytes);
      std::memcpy(next + kVectorBytes, &vector, kVectorBytes);
    }
    if (end - next > kVectorBytes) std::memcpy(next, &vector, kVectorBytes);
    std::memcpy(end - kVectorBytes, &vector, kVectorBytes);
  }

  // Up to 64 cells, the first from the lowest bit.
  void expand(Span cells, uint64_t bits) const {
    expand_rows(cells, 1, 0, [=](int64_t) { return bits; });
  }

  // The same for `rows` rows from this one on, which lie `stride` bytes apart.
  template <class Bits>
  void expand_rows(Span cells, int64_t rows, int64_t stride, Bits bits_of_row) const {
    const int64_t bytes = (cells.end - cells.begin) * sizeof(Cell);
    const auto in_pieces = [&](auto piece) {
      // The last piece may overlap the one before it.
      const uint64_t last = bytes - piece;
      char* start = address(cells.begin);
      for (int64_t row = 0; row < rows; ++row, start += stride) {
        const uint64_t bits = bits_of_row(row);
        for (uint64_t byte = 0; byte < last; byte += piece)
          expand_piece<piece>(start + byte, bits >> byte / sizeof(Cell));
        expand_piece<piece>(start + last, bits >> last / sizeof(Cell));
      }
    };
    if (bytes >= kVectorBytes) return in_pieces(Bytes<kVectorBytes>());
    if (bytes >= 16) return in_pieces(Bytes<16>());
    if (bytes >= 8) return in_pieces(Bytes<8>());
    if (bytes >= 4) return in_pieces(Bytes<4>());
    if (bytes > 0) return in_pieces(Bytes<sizeof(Cell)>());
  }

 private:
  static constexpr int kVectorBytes = 32, kLanes = kVectorBytes / sizeof(Cell);
  typedef Cell Vector __attribute__((vector_size(kVectorBytes)));

  template <int kBytes>
  using Bytes = std::integral_constant<int, kBytes>;

  char* address(int64_t column) const { return row_ + column * int64_t(sizeof(Cell)); }

  template <int kBytes>
  void expand_piece(char* target, uint64_t bits) const {
    Vector spread{}, selector{};
    if constexpr (sizeof(Cell) == 1) {
      // Each byte of `bits` goes to eight lanes.
      typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));
      const Vector repeated = Vector(Words{} + uint32_t(bits));

#pragma GCC unroll 32
      for (int lane = 0; lane < kLanes; ++lane) spread[lane] = repeated[lane / 16 * 16 + lane / 8];
    } else {
      spread += Cell(bits);
    }
#pragma GCC unroll 32
    for (int lane = 0; lane < kLanes; ++lane) selector[lane] = Cell(1) << lane % (8 * sizeof(Cell));
    const Vector is_hidden = Vector((spread & selector) == 0);
    const Vector cells = (is_hidden & hidden_) | (~is_hidden & seen_);
    std::memcpy(target, &cells, kBytes);
  }

  char* row_;
  Cell seen_, hidden_;
};

}  // namespace pymask::cpu
