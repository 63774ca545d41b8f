#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "cpu/kernels.h"

namespace pymask::cpu {

void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t last = (address + bytes) & ~(kHugePage - 1);
  if (first >= last) return;
  // Some virtual machines give free huge pages to their host, and are slow to get them back.
  const char* setting = std::getenv("PYMASK_HUGE_PAGES");
  if (setting && std::strcmp(setting, "0") == 0) return;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace pymask::cpu
