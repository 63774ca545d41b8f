// Integers, intervals and words of bits that are exact over all of int64.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PYMASK_SHARED __host__ __device__ __forceinline__
// Lets a shared template call a lambda that exists on one side only.
#define PYMASK_CALLS_BACK _Pragma("nv_exec_check_disable")
#else
#define PYMASK_SHARED inline
#define PYMASK_CALLS_BACK
#endif

namespace pymask {

template <class T>
PYMASK_SHARED T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
PYMASK_SHARED T greater(T a, T b) {
  return a < b ? b : a;
}

PYMASK_SHARED int64_t ceil_div(int64_t count, int64_t size) {
  return count / size + (count % size != 0);
}

PYMASK_SHARED int64_t floor_mod(int64_t value, int64_t modulus) {
  const int64_t remainder = value % modulus;
  return remainder < 0 ? remainder + modulus : remainder;
}

// Values read on a GPU are unchecked, so sums of them must not be undefined behaviour.
PYMASK_SHARED int64_t wrapping_add(int64_t a, int64_t b) {
  return int64_t(uint64_t(a) + uint64_t(b));
}

// The exact distance, for low <= high.
PYMASK_SHARED uint64_t distance(int64_t low, int64_t high) {
  return uint64_t(high) - uint64_t(low);
}

// Whether `value` is `previous` plus 1, without wrapping.
PYMASK_SHARED bool follows(int64_t previous, int64_t value) {
  return previous < value && distance(previous, value) == 1;
}

// Both ends are included, so that every int64 can be inside.
struct Interval {
  int64_t low, high;

  PYMASK_SHARED bool empty() const { return high < low; }
  PYMASK_SHARED bool contains(int64_t value) const { return low <= value && value <= high; }
  PYMASK_SHARED bool meets(Interval other) const {
    return greater(low, other.low) <= lesser(high, other.high);
  }
};

PYMASK_SHARED Interval everything() { return {INT64_MIN, INT64_MAX}; }
PYMASK_SHARED Interval nothing() { return {INT64_MAX, INT64_MIN}; }

PYMASK_SHARED Interval only(int64_t value) { return {value, value}; }

// Saturates at the ends of int64, so a reach of UINT64_MAX is unbounded.
PYMASK_SHARED Interval around(int64_t centre, uint64_t left, uint64_t right) {
  return {int64_t(uint64_t(centre) - lesser(left, distance(INT64_MIN, centre))),
          int64_t(uint64_t(centre) + lesser(right, distance(centre, INT64_MAX)))};
}

struct Span {
  int64_t begin, end;
};

// Which of the `count` values first, first + 1, ... lie in `accepted`. Always 0 <= begin <= end.
PYMASK_SHARED Span overlap(Interval accepted, int64_t first, int64_t count) {
  if (accepted.high < first || accepted.high < accepted.low) return {0, 0};
  const uint64_t skipped = accepted.low > first ? distance(first, accepted.low) : 0;
  const uint64_t last = distance(first, accepted.high);
  return {int64_t(lesser(skipped, uint64_t(count))),
          last < uint64_t(count) ? int64_t(last) + 1 : count};
}

template <class Word>
PYMASK_SHARED Word bits_below(int64_t count) {
  return count >= int64_t(8 * sizeof(Word)) ? ~Word(0) : (Word(1) << count) - 1;
}

template <class Word>
PYMASK_SHARED Word bits_of(Span span) {
  return bits_below<Word>(span.end) & ~bits_below<Word>(span.begin);
}

PYMASK_SHARED int count_bits(uint64_t word) {
#ifdef __CUDA_ARCH__
  return __popcll(word);
#else
  return __builtin_popcountll(word);
#endif
}

// One past the highest set bit, of a word that is not zero.
PYMASK_SHARED int bit_length(uint64_t word) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(word);
#else
  return 64 - __builtin_clzll(word);
#endif
}

}  // namespace pymask
