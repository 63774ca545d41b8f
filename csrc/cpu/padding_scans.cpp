// Questions about padding that would cost more than a decode step's mask if torch answered them.
#include <algorithm>

#include "cpu/flags.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace pymask::cpu {

bool only_zeros_and_ones(const View& integers, int64_t samples) {
  return vectorised([&] {
    return with_width(integers.width, [&](auto type) {
      using Bits = decltype(type);
      // With a single total, each vector would wait for the one before it.
      constexpr int64_t kLanes = 128 / sizeof(Bits);
      Bits in_any[kLanes] = {};
      for (int64_t sample = 0; sample < samples; ++sample) {
        const char* start = integers.start(sample, 0);
        int64_t i = 0;
        for (; integers.token_stride == sizeof(Bits) && i + kLanes <= integers.length;
             i += kLanes) {
          for (int64_t lane = 0; lane < kLanes; ++lane) {
            in_any[lane] |= read<Bits>(start + (i + lane) * sizeof(Bits));
          }
        }
        for (; i < integers.length; ++i) {
          if (read<Bits>(start + i * integers.token_stride) > 1) return false;
        }
      }
      return *std::max_element(in_any, in_any + kLanes) <= 1;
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
