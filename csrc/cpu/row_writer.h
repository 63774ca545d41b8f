// Writes the cells of one dense row, from runs or from bits.
#pragma once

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
    char* next = address(cells.begin);
    char* const end = address(cells.end);
    for (; end - next >= kVectorBytes; next += kVectorBytes, bits >>= kLanes) {
      expand_vector(next, bits);
    }
    for (; next < end; next += sizeof(Cell), bits >>= 1) {
      std::memcpy(next, bits & 1 ? &seen_ : &hidden_, sizeof(Cell));
    }
  }

 private:
  static constexpr int kVectorBytes = 32, kLanes = kVectorBytes / sizeof(Cell);
  typedef Cell Vector __attribute__((vector_size(kVectorBytes)));

  char* address(int64_t column) const { return row_ + column * int64_t(sizeof(Cell)); }

  void expand_vector(char* target, uint64_t bits) const {
    Vector spread{}, selector{};
    if constexpr (sizeof(Cell) == 1) {
      uint64_t repeated[4];
      for (int i = 0; i < 4; ++i) repeated[i] = (bits >> 8 * i & 0xff) * 0x0101010101010101;
      std::memcpy(&spread, repeated, kVectorBytes);
    } else {
      spread += Cell(bits);
    }
#pragma GCC unroll 32
    for (int lane = 0; lane < kLanes; ++lane) selector[lane] = Cell(1) << lane % (8 * sizeof(Cell));
    const Vector is_hidden = Vector((spread & selector) == 0);
    const Vector cells = (is_hidden & hidden_) | (~is_hidden & seen_);
    std::memcpy(target, &cells, kVectorBytes);
  }

  char* row_;
  Cell seen_, hidden_;
};

}  // namespace pymask::cpu
