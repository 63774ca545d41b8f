// A lowered mask, placed on rows and columns. It is plain data, shared by the CPU and CUDA kernels.
//
// Each head has a Boolean formula over tests, as postfix steps. core/relations.h runs a test.
#pragma once

#include "core/view.h"

namespace pymask {

// The enums of this file are numbered as in pymask/_core/opcodes.py. No switch over one has a
// default, so the compiler finds every place that a new member needs.

// q and k are the values that a step's two sources give.
enum class Relation : uint8_t {
  kMerge,        // no test: joins the two topmost results
  kAlways,       // true
  kBand,         // q - left <= k <= q + right
  kSinks,        // 0 <= k < size and k <= q
  kSameChunk,    // k // size == q // size
  kUpToChunk,    // k // size <= q // size
  kSameResidue,  // k % size == q % size
  kSameGroup,    // k == q >= 0
  kKeyWithin,    // k lies in `fixed`
  kKeyBelow,     // k < data[sample]
  kKeyFlag,      // k != 0
  kQueryFlag,    // q != 0
  kSameSegment,  // no boundary in data separates q from k
  kAncestor,  // k is q's ancestor in the tree that data ranks, which starts at size + extra[sample]
  kRanges,    // data[q, r] <= k <= extra[q, r] for some r
  kSelection,  // k // key_block == data[q // query_block, r] >= 0 for some r
  kTable,      // data[q // query_block, k // key_block] != 0
};

enum class Join : uint8_t { kPush, kAnd, kOr };

// What a source gives for a row or column: its position, its index, or a tensor's entry at either.
enum class Reads : uint8_t { kPosition, kIndex, kAtPosition, kAtIndex };

// How an axis finds its positions.
enum class Placing : uint8_t {
  kCounted,  // offset + index
  kShifted,  // offset + index + places[sample]
  kListed,   // places[sample, index]
};

constexpr int32_t kNoView = -1;
// Larger operands come first, so a formula of n tests needs a depth of about log2(n).
constexpr int kMaxDepth = 32;

struct Source {
  Reads reads = Reads::kPosition;
  int32_t view = kNoView;
};

struct Step {
  Relation relation = Relation::kAlways;
  Join join = Join::kPush;
  bool negate = false;
  bool ignores_query = false;
  bool scattered = false;  // what a query sees is no single interval
  Source query, key;
  int32_t data = kNoView, extra = kNoView;
  int32_t query_block = 1, key_block = 1;
  int64_t size = 0;
  uint64_t left = 0, right = 0;  // UINT64_MAX is unbounded
  Interval fixed = {0, 0};
};

// One window over positions, and tests that ignore the query, all joined by `and`.
struct BandWidths {
  uint64_t left = UINT64_MAX, right = UINT64_MAX;
};

struct Formula {
  int32_t first_step, step_count;
  bool has_one_band;  // the commonest kind of mask, which has a CPU path of its own
  BandWidths band;
};

// A row or a column. Its index counts from the start of the whole mask.
struct Token {
  int64_t position, index;
};

// The `length` rows or columns of a mask from `first` on.
struct Axis {
  int64_t first, length, offset;
  Placing placing;
  View places;

  PYMASK_SHARED bool listed() const { return placing == Placing::kListed; }
  PYMASK_SHARED Token token(int64_t sample, int64_t i) const {
    const int64_t index = first + i;
    if (listed()) return {places.holds(index) ? load(places, sample, 0, index) : 0, index};
    const int64_t shift = placing == Placing::kShifted ? load(places, sample, 0, 0) : 0;
    return {wrapping_add(offset + index, shift), index};
  }
};

// The cells that a kernel works on. A plane is one head of one sample.
struct Geometry {
  int64_t samples, heads;
  Axis rows, columns;

  PYMASK_SHARED int64_t planes() const { return samples * heads; }
};

// The formula and the tensors of one plane.
struct Plane {
  int64_t sample, head;
  const Formula* formula;
  const Step* steps;
  const View* views;

  PYMASK_SHARED int step_count() const { return formula->step_count; }
  PYMASK_SHARED int64_t at(int32_t view, int64_t index, int64_t item = 0) const {
    return load(views[view], sample, head, index, item);
  }
};

// Counts of the tables, which lie in one block of bytes so that a GPU can be given a copy.
struct Layout {
  int32_t formulas, steps, views;
  int32_t choices;  // each head's formula, or one for all
  int32_t most_steps, stack_depth;

  PYMASK_SHARED int64_t steps_at() const { return formulas * int64_t(sizeof(Formula)); }
  PYMASK_SHARED int64_t views_at() const { return steps_at() + steps * int64_t(sizeof(Step)); }
  PYMASK_SHARED int64_t choices_at() const { return views_at() + views * int64_t(sizeof(View)); }
  PYMASK_SHARED int64_t bytes() const { return choices_at() + choices * int64_t(sizeof(int32_t)); }

  PYMASK_SHARED Plane plane(const char* tables, int64_t sample, int64_t head) const {
    const int32_t choice = read<int32_t>(tables + choices_at() + (choices > 1 ? 4 * head : 0));
    const Formula* formula = reinterpret_cast<const Formula*>(tables) + choice;
    return {sample, head, formula,
            reinterpret_cast<const Step*>(tables + steps_at()) + formula->first_step,
            reinterpret_cast<const View*>(tables + views_at())};
  }
};

struct Program : Geometry {
  Layout layout;
  const char* tables;

  Plane plane(int64_t flat) const {
    return heads == 1 ? layout.plane(tables, flat, 0)
                      : layout.plane(tables, flat / heads, flat % heads);
  }
};

// Runs the formula on words of independent bits. `test(i)` gives step i's word, negation included.
PYMASK_CALLS_BACK
template <class Stack, class Test>
PYMASK_SHARED auto evaluate(const Plane& plane, Stack& stack, Test test) {
  decltype(test(0)) top{};
  int depth = 0;
  for (int i = 0; i < plane.step_count(); ++i) {
    const Step& step = plane.steps[i];
    const auto operand = step.relation == Relation::kMerge ? stack[--depth] : test(i);
    if (step.join == Join::kPush) {
      stack[depth++] = top;
      top = operand;
    } else {
      top = step.join == Join::kAnd ? top & operand : top | operand;
    }
  }
  return top;
}

}  // namespace pymask
