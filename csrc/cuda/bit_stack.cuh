// The stack on which a warp evaluates a formula, in shared memory.
//
// A level holds a bit for each cell of a tile of 32 rows. Each lane owns the words of one row.
#pragma once

#include <algorithm>

#include "core/bounds.h"
#include "cuda/warp.cuh"

namespace pymask::cuda {

// From one word of a row to its next. Being odd, it spreads both a row and a column over all banks.
constexpr int kWordPitch = kLanes + 1;

struct StackShape {
  int levels;
  int columns;  // of a tile: a power of two from 32 to 1024. A level has room for 32 more.

  PYMASK_SHARED int level_words() const { return (columns / kLanes + 1) * kWordPitch; }
  size_t bytes() const { return kWarpsPerBlock * levels * level_words() * sizeof(uint32_t); }
};

// The stack for tiles of `columns` columns, or of fewer if the formula is too deep for that.
inline StackShape stack_for(const Program& program, int columns) {
  constexpr size_t kMostSharedBytes = 48 << 10;
  const Step* steps = reinterpret_cast<const Step*>(program.tables + program.layout.steps_at());
  // A list of ranges is painted on a level of its own.
  const bool paints = std::any_of(steps, steps + program.layout.steps,
                                  [](const Step& step) { return step.scattered; });
  StackShape shape{program.layout.stack_depth + paints, columns};
  while (shape.bytes() > kMostSharedBytes) shape.columns /= 2;
  return shape;
}

// One row's words on one level.
struct BitRow {
  int start;

  __device__ __forceinline__ uint32_t& operator[](int word) const {
    return shared_words[start + word * kWordPitch];
  }
  // The words from the one that holds `column` on.
  __device__ __forceinline__ BitRow from(uint32_t column) const {
    return {start + int(column / kLanes) * kWordPitch};
  }
};

__device__ __forceinline__ BitRow bottom_row(StackShape shape, int row) {
  return {int(threadIdx.x / kLanes) * shape.levels * shape.level_words() + row};
}

// Joins a test's result to the top level, by `and` or `or`. A level that is all full or all empty
// is known by its TileState alone, and its words are then arbitrary.
class Joiner {
 public:
  // The state that no operand can change.
  static __device__ __forceinline__ TileState final_state(Join join) {
    return join == Join::kOr ? kFull : kEmpty;
  }

  // `or` is `and` with both operands and the result inverted.
  __device__ __forceinline__ Joiner(BitRow row, TileState state, Join join, bool negate)
      : row_(row),
        state_(state),
        invert_(join == Join::kOr ? kAllLanes : 0),
        invert_operand_(negate ? ~invert_ : invert_) {}

  // The cells of a word that the operand can still change.
  __device__ __forceinline__ uint32_t open(int word) const {
    return (row_[word] ^ invert_) | (state_ == kPartial ? 0 : kAllLanes);
  }

  __device__ __forceinline__ void join(int word, uint32_t operand) {
    const uint32_t still_open = open(word) & (operand ^ invert_operand_);
    row_[word] = still_open ^ invert_;
    open_somewhere_ |= still_open;
    open_everywhere_ &= still_open;
  }

  // The level's state once every word has been joined.
  __device__ __forceinline__ TileState state() const {
    if (!any_lane(open_somewhere_ != 0)) return invert_ ? kFull : kEmpty;
    if (!any_lane(open_everywhere_ != kAllLanes)) return invert_ ? kEmpty : kFull;
    return kPartial;
  }

  // The level's state if instead the operand is the same in every cell.
  __device__ __forceinline__ TileState state_given(bool holds) const {
    if (holds != bool(invert_operand_)) return state_;
    return invert_ ? kFull : kEmpty;
  }

 private:
  BitRow row_;
  TileState state_;
  uint32_t invert_, invert_operand_;
  uint32_t open_somewhere_ = 0, open_everywhere_ = kAllLanes;
};

}  // namespace pymask::cuda
