// Reads which entries of a tensor are not zero, as words of 64 bits.
#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "core/view.h"

namespace pymask::cpu {

constexpr int64_t kWordKeys = 64;

// One line of a tensor.
struct Flags {
  const char* start;
  int64_t stride, length;
  int width;
  uint64_t magnitude;
};

inline Flags flags_of(const View& view, int64_t sample, int64_t head) {
  return {view.start(sample, head), view.token_stride, view.length, view.width,
          view.magnitude_bits()};
}

// A bit for each of eight bytes that is not zero.
inline uint64_t pack_bytes(uint64_t bytes) {
  constexpr uint64_t kLowSeven = 0x7f7f7f7f7f7f7f7f;
  const uint64_t top_bits = (((bytes & kLowSeven) + kLowSeven) | bytes) & ~kLowSeven;
  return top_bits * 0x0002040810204081 >> 56;
}

// Swaps bit j of word i with bit i of word j, by swapping ever smaller corners.
inline void transpose(uint64_t (&square)[kWordKeys]) {
  uint64_t low = UINT32_MAX;
  for (int side = kWordKeys / 2; side > 0; side /= 2, low ^= low << side) {
    for (int corner = 0; corner < kWordKeys; corner += 2 * side) {
      for (int i = corner; i < corner + side; ++i) {
        const uint64_t differing = (square[i] >> side ^ square[i + side]) & low;
        square[i] ^= differing << side;
        square[i + side] ^= differing;
      }
    }
  }
}

// The bits of the 64 neighbouring entries at `entries`.
template <class Bits>
uint64_t pack_flags(const char* entries, Bits magnitude) {
  uint64_t bits = 0;
#ifdef __SSE2__
  if constexpr (sizeof(Bits) == 1) {
    for (int i = 0; i < kWordKeys; i += 16) {
      const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(entries + i));
      bits |= uint64_t(_mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_setzero_si128()))) << i;
    }
    return ~bits;
  }
#endif
  // Padding comes in long runs, and this test for one is vectorised.
  typedef uint64_t Vector __attribute__((vector_size(32)));
  const uint64_t repeated = read<Bits>(entries) * (UINT64_MAX / Bits(-1));
  Vector differences{};
#pragma GCC unroll 16
  for (size_t byte = 0; byte < kWordKeys * sizeof(Bits); byte += sizeof(Vector)) {
    Vector some;
    std::memcpy(&some, entries + byte, sizeof(Vector));
    differences |= some ^ repeated;
  }
  if (!(differences[0] | differences[1] | differences[2] | differences[3]))
    return repeated & magnitude ? UINT64_MAX : 0;
  for (uint64_t i = 0; i < kWordKeys; ++i) {
    bits |= uint64_t((read<Bits>(entries + i * sizeof(Bits)) & magnitude) != 0) << i;
  }
  return bits;
}

// Calls take(word, bits) for each 64 of `count` entries. A bit is set if its entry exists and is
// not zero.
template <class Take>
void read_flags(const Flags flags, int64_t first, int64_t count, const Take& take) {
  const Span held = overlap({0, flags.length - 1}, first, count);
  with_width(flags.width, [&](auto type) {
    using Bits = decltype(type);
    const Bits magnitude = Bits(flags.magnitude);
    const bool packs = flags.stride == sizeof(Bits) && flags.length >= kWordKeys;
    for (int64_t start = 0; start < count; start += kWordKeys) {
      const int64_t begin = greater(start, held.begin), end = lesser(start + kWordKeys, held.end);
      uint64_t bits = 0;
      if (packs && end - begin == kWordKeys) {
        bits = pack_flags(flags.start + (first + begin) * sizeof(Bits), magnitude);
      } else if (packs && begin < end) {
        // Near the end of the line, this reads 64 entries that include the wanted ones.
        const int64_t from = lesser(first + begin, flags.length - kWordKeys);
        bits = pack_flags(flags.start + from * sizeof(Bits), magnitude) >> (first + begin - from);
        bits = (bits & bits_below<uint64_t>(end - begin)) << (begin - start);
      } else {
        int64_t i = begin;
        for (; flags.stride == 1 && sizeof(Bits) == 1 && end - i >= 8; i += 8) {
          bits |= pack_bytes(read<uint64_t>(flags.start + (first + i))) << (i - start);
        }
        for (; i < end; ++i) {
          const Bits value = read<Bits>(flags.start + (first + i) * flags.stride);
          bits |= uint64_t((value & magnitude) != 0) << (i - start);
        }
      }
      take(start / kWordKeys, bits);
    }
  });
}

}  // namespace pymask::cpu
