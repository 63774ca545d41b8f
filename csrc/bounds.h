// Decides whole tiles from the extremes of their rows and columns, on the CPU and in CUDA.
#pragma once

#include "program.h"

namespace pymask {

// What a tile holds, numbered as in pymask/_tiles.py. From bounds alone, kMixed means undecided.
enum TileState : uint8_t { kFull = 1, kEmpty = 2, kMixed = kFull | kEmpty };

// One test's extremes over some queries' intervals, or over some keys' values.
struct Bounds {
  Interval hull = nothing();     // their union's ends
  Interval core = everything();  // their intersection
  bool complete = true;          // no key lacks a value

  PYMASK_SHARED void add(const Bounds& other) {
    hull = {lesser(hull.low, other.hull.low), greater(hull.high, other.hull.high)};
    core = {greater(core.low, other.core.low), lesser(core.high, other.core.high)};
    complete = complete && other.complete;
  }
  PYMASK_SHARED void add_query(Interval accepted) { add({accepted, accepted, true}); }
  PYMASK_SHARED void add_key(Value key) {
    add({key.present ? Interval{key.value, key.value} : nothing(), everything(), key.present});
  }
};

// `queries` and `keys` hold one Bounds for each step.
template <class Stack>
PYMASK_SHARED TileState classify(const Program& program, Stack& stack, const Bounds* queries,
                                 const Bounds* keys) {
  // "Some cell may hold" and "every cell must hold" both distribute over `and` and `or`.
  constexpr uint32_t kMay = 1, kMust = 2;
  const uint32_t verdict = evaluate(program, stack, [&](int i) -> uint32_t {
    const Interval values = keys[i].hull, hull = queries[i].hull, core = queries[i].core;
    const bool may = greater(values.low, hull.low) <= lesser(values.high, hull.high);
    const bool must = keys[i].complete && core.low <= values.low && values.high <= core.high;
    if (program.steps[i].negate) return (must ? 0 : kMay) | (may ? 0 : kMust);
    return (may ? kMay : 0) | (must ? kMust : 0);
  });
  return verdict & kMust ? kFull : verdict & kMay ? kMixed : kEmpty;
}

}  // namespace pymask
