// Runs a loop on torch's threads with the widest vectors that this processor has.
#pragma once

#include <sys/mman.h>

#include "../program.h"
#include "../torch_runtime.h"

namespace pymask::cpu {

#if defined(__x86_64__) && !defined(PYMASK_BASELINE_ONLY)
// `flatten` compiles everything that the body calls for AVX2 as well.
template <class Body>
__attribute__((target("avx2,bmi2"), flatten)) auto with_avx2(const Body& body) {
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

// Calls body(sample, span) for pieces of a [samples, items] loop. An item writes `item_bytes`.
template <class Body>
void for_each_piece(int64_t samples, int64_t items, int64_t item_bytes, const Body& body) {
  constexpr int64_t kBytesWorthAThread = 128 << 10;
  const int64_t grain = ceil_div(kBytesWorthAThread, greater<int64_t>(item_bytes, 1));
  torch_runtime::parallel_for(samples * items, grain, [&](int64_t begin, int64_t end) {
    vectorised([&] {
      for (int64_t sample = begin / items; sample * items < end; ++sample) {
        const int64_t first = sample * items;
        body(sample, Span{greater(begin, first) - first, lesser(end - first, items)});
      }
    });
  });
}

// Page faults cost more than the writes to a large new output. All of it is about to be written,
// so huge pages waste nothing.
inline void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t last = (address + bytes) & ~(kHugePage - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace pymask::cpu
