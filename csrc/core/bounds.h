// Decides whole tiles from the extremes of their rows and columns, on the CPU and in CUDA.
#pragma once

#include "core/relations.h"

namespace pymask {

// What a tile holds, numbered as in pymask/_core/opcodes.py. From bounds alone, kPartial is
// undecided.
enum TileState : uint8_t { kFull = 1, kEmpty = 2, kPartial = kFull | kEmpty };

// One test's extremes over the intervals of some queries, or of some keys.
struct Bounds {
  Interval hull = nothing();     // the least low and the greatest high
  Interval core = everything();  // the greatest low and the least high
  bool complete = true;          // none is empty

  PYMASK_SHARED void add(const Bounds& other) {
    hull = {lesser(hull.low, other.hull.low), greater(hull.high, other.hull.high)};
    core = {greater(core.low, other.core.low), lesser(core.high, other.core.high)};
    complete = complete && other.complete;
  }
  PYMASK_SHARED void add(Interval side) { add(Bounds{side, side, !side.empty()}); }
};

// "Some cell may hold" and "every cell must hold" both distribute over `and` and `or`.
constexpr uint32_t kMay = 1, kMust = 2;

PYMASK_SHARED uint32_t verdict_of(const Step& step, const Bounds& queries, const Bounds& keys) {
  const bool must = !step.scattered && queries.complete && keys.complete &&
                    keys.core.low <= queries.core.high && queries.core.low <= keys.core.high;
  return (queries.hull.meets(keys.hull) ? kMay : 0) | (must ? kMust : 0);
}

// `verdict(i)` gives step i's kMay and kMust, before any negation.
PYMASK_CALLS_BACK
template <class Stack, class Verdict>
PYMASK_SHARED TileState classify(const Plane& plane, Stack& stack, Verdict verdict) {
  const uint32_t whole = evaluate(plane, stack, [&](int i) -> uint32_t {
    const uint32_t own = verdict(i);
    return plane.steps[i].negate ? (own & kMust ? 0 : kMay) | (own & kMay ? 0 : kMust) : own;
  });
  return whole & kMust ? kFull : whole & kMay ? kPartial : kEmpty;
}

}  // namespace pymask
