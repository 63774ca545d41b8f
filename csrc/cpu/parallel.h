// Runs a loop on torch's threads with the widest vectors that this processor has.
#pragma once

#include "core/numbers.h"
#include "runtime/loops.h"

namespace pymask::cpu {

#if defined(__x86_64__) && !defined(PYMASK_BASELINE_ONLY)
// `flatten` compiles everything that the body calls for AVX2 as well.
template <class Body>
__attribute__((target("avx2,bmi2,popcnt"), flatten)) auto with_avx2(const Body& body) {
  return body();
}

template <class Body>
auto vectorised(const Body& body) {
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
  return has_avx2 ? with_avx2(body) : body();
}
#else
template <class Body>
auto vectorised(const Body& body) {
  return body();
}
#endif

// Calls body(plane, span) for pieces of a [planes, items] loop. An item writes `item_bytes`.
template <class Body>
void for_each_piece(int64_t planes, int64_t items, int64_t item_bytes, const Body& body) {
  constexpr int64_t kBytesWorthAThread = 128 << 10;
  const int64_t grain = ceil_div(kBytesWorthAThread, greater<int64_t>(item_bytes, 1));
  loops::parallel_for(planes * items, grain, [&](int64_t begin, int64_t end) {
    vectorised([&] {
      int64_t work = 0;
      for (int64_t plane = begin / items; plane * items < end; ++plane) {
        work += greater<int64_t>(items * item_bytes, 64);
        if (work >= loops::kWorkBetweenPolls) loops::poll(), work = 0;
        const int64_t first = plane * items;
        body(plane, Span{greater(begin, first) - first, lesser(end - first, items)});
      }
    });
  });
}

}  // namespace pymask::cpu
