// Questions about padding that would cost more than a decode step's mask if torch answered them.
#include "cpu/flags.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace pymask::cpu {

bool only_zeros_and_ones(const View& integers, int64_t samples) {
  return vectorised([&] {
    return with_width(integers.width, [&](auto type) {
      using Bits = decltype(type);
      Bits in_any = 0;
      for (int64_t sample = 0; sample < samples; ++sample) {
        const char* start = integers.start(sample, 0);
        const auto gather = [&](int64_t stride) {
#pragma GCC unroll 4
          for (int64_t i = 0; i < integers.length; ++i) in_any |= read<Bits>(start + i * stride);
        };
        integers.token_stride == sizeof(Bits) ? gather(sizeof(Bits))
                                              : gather(integers.token_stride);
      }
      return in_any <= 1;
    });
  });
}

bool all_nonzero(const View& view, int64_t samples, Span tokens) {
  return vectorised([&] {
    const int64_t count = tokens.end - tokens.begin;
    for (int64_t sample = 0; sample < samples; ++sample) {
      int64_t nonzero = 0;
      read_flags(flags_of(view, sample, 0), tokens.begin, count,
                 [&](int64_t, uint64_t bits) { nonzero += count_bits(bits); });
      if (nonzero != count) return false;
    }
    return true;
  });
}

}  // namespace pymask::cpu
