// A lowered mask and its index logic, shared by the CPU and CUDA kernels.
//
// A mask is a Boolean formula over tests. Each test gives every key a value and every query an
// interval, and holds where the value lies in the interval.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define PYMASK_SHARED __host__ __device__ __forceinline__
// Lets a shared template call a lambda that exists on one side only.
#define PYMASK_CALLS_BACK _Pragma("nv_exec_check_disable")
#else
#define PYMASK_SHARED inline
#define PYMASK_CALLS_BACK
#endif

namespace pymask {

// Sixteen patterns need at most 32 tests, 31 merges and 32 views: under CUDA's 4 KiB of parameters.
constexpr int kMaxSteps = 64;
constexpr int kMaxViews = 32;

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

// Both ends are included, so that every int64 can be inside.
struct Interval {
  int64_t low, high;

  PYMASK_SHARED bool contains(int64_t value) const { return low <= value && value <= high; }
};

PYMASK_SHARED Interval everything() { return {INT64_MIN, INT64_MAX}; }
PYMASK_SHARED Interval nothing() { return {INT64_MAX, INT64_MIN}; }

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

enum class Encoding : uint8_t { kUnsigned, kSigned, kFloating };

// A [samples, length] tensor. Strides are in bytes, and zero where it is broadcast.
struct View {
  const char* data;
  int64_t sample_stride, token_stride, length;
  uint8_t width;
  Encoding encoding;

  PYMASK_SHARED bool holds(int64_t index) const { return 0 <= index && index < length; }
  PYMASK_SHARED const char* address(int64_t sample, int64_t index) const {
    return data + sample * sample_stride + index * token_stride;
  }
  // Floats are only compared with zero, which all bits but the sign decide.
  PYMASK_SHARED uint64_t magnitude_bits() const {
    return bits_below<uint64_t>(8 * width - (encoding == Encoding::kFloating));
  }
};

template <class T>
PYMASK_SHARED T read(const char* address) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const T*>(address);
#else
  T value;  // a CPU tensor made from a buffer may be unaligned
  std::memcpy(&value, address, sizeof(T));
  return value;
#endif
}

// Calls `body` with an unsigned integer of `width` bytes, to hoist the choice out of a loop.
PYMASK_CALLS_BACK
template <class Body>
PYMASK_SHARED auto with_width(int width, Body body) {
  if (width == 8) return body(uint64_t{});
  if (width == 1) return body(uint8_t{});
  if (width == 4) return body(uint32_t{});
  return body(uint16_t{});
}

PYMASK_SHARED int64_t load(const View& view, int64_t sample, int64_t index) {
  const char* address = view.address(sample, index);
  const uint64_t bits =
      with_width(view.width, [=](auto type) -> uint64_t { return read<decltype(type)>(address); });
  const int spare = 64 - 8 * view.width;
  if (view.encoding == Encoding::kSigned) return int64_t(bits << spare) >> spare;
  return int64_t(bits & view.magnitude_bits());
}

// The next three enums are numbered as in pymask/_lowering.py. q and k are coordinates.
enum class Relation : uint8_t {
  kMerge,     // no test: joins the two topmost results
  kAlways,    // true
  kWindow,    // q - a <= k <= q + b, where -1 is unbounded
  kSinks,     // k <= q and k < a
  kChunk,     // k // a == q // a
  kBlock,     // k // a <= q // a
  kResidue,   // k % a == q % a
  kGroup,     // k == q >= 0
  kBelow,     // k < a, or k < data[sample]
  kValid,     // data[sample, k] != 0
  kSegment,   // no boundary in data separates q from k
  kPreorder,  // k <= q, once the tokens from position a on are ranked by data
  kFromZero,  // q >= 0
  kCount
};

enum class Join : uint8_t { kPush, kAnd, kOr, kCount };

// A token's coordinate is its position, at[sample, position] or position - at[sample].
enum class Coordinate : uint8_t { kPosition, kTable, kShifted, kCount };

struct Step {
  int64_t a, b;
  Relation relation;
  Join join;
  Coordinate coordinate;
  bool negate;
  int8_t at, data;  // indices of views, or -1

  PYMASK_SHARED bool ignores_query() const {
    return relation == Relation::kAlways || relation == Relation::kBelow ||
           relation == Relation::kValid;
  }
};

// Row or column i is the token at offset + places[sample] + i, or at places[sample, i] if listed.
struct Axis {
  int64_t length, offset;
  View places;
  bool placed, listed;

  PYMASK_SHARED int64_t position(int64_t sample, int64_t index) const {
    if (listed) return load(places, sample, index);
    return wrapping_add(offset + index, placed ? load(places, sample, 0) : 0);
  }
};

struct Program {
  int64_t samples;
  Axis rows, columns;
  int step_count, stack_depth;
  Step steps[kMaxSteps];
  View views[kMaxViews];
};

// A token outside a tensor has no value, and fails the test.
struct Value {
  int64_t value;
  bool present;
};

PYMASK_SHARED Value coordinate(const Program& program, const Step& step, int64_t sample,
                               int64_t position) {
  if (step.relation == Relation::kPreorder && position >= step.a) {
    const View& ranks = program.views[step.data];
    if (!ranks.holds(position - step.a)) return {0, false};
    return {wrapping_add(step.a, load(ranks, sample, position - step.a)), true};
  }
  if (step.coordinate == Coordinate::kPosition) return {position, true};
  const View& at = program.views[step.at];
  if (step.coordinate == Coordinate::kShifted) {
    return {int64_t(distance(load(at, sample, 0), position)), true};
  }
  return at.holds(position) ? Value{load(at, sample, position), true} : Value{0, false};
}

PYMASK_SHARED Value key_value(const Program& program, const Step& step, int64_t sample,
                              int64_t position) {
  if (step.relation == Relation::kValid) {
    const View& valid = program.views[step.data];
    return {0, valid.holds(position) && load(valid, sample, position) != 0};
  }
  Value key = coordinate(program, step, sample, position);
  if (step.relation == Relation::kResidue) key.value = floor_mod(key.value, step.a);
  return key;
}

PYMASK_SHARED Interval segment_of(const View& boundaries, int64_t position) {
  int64_t passed = 0, end = boundaries.length;
  while (passed < end) {
    const int64_t middle = passed + (end - passed) / 2;
    if (load(boundaries, 0, middle) <= position) {
      passed = middle + 1;
    } else {
      end = middle;
    }
  }
  if (passed == 0 || passed == boundaries.length) return nothing();
  return {load(boundaries, 0, passed - 1), wrapping_add(load(boundaries, 0, passed), -1)};
}

// The key values that every query accepts, for a step that ignores the query.
PYMASK_SHARED Interval always_accepted(const Program& program, const Step& step, int64_t sample) {
  if (step.relation != Relation::kBelow) return everything();
  const int64_t limit = step.data < 0 ? step.a : load(program.views[step.data], sample, 0);
  return limit == INT64_MIN ? nothing() : Interval{INT64_MIN, limit - 1};
}

// The key values that the query at `position` accepts.
PYMASK_SHARED Interval accepted_keys(const Program& program, const Step& step, int64_t sample,
                                     int64_t position) {
  if (step.ignores_query()) return always_accepted(program, step, sample);
  const Value query = coordinate(program, step, sample, position);
  if (!query.present) return nothing();
  const int64_t q = query.value;
  switch (step.relation) {
    case Relation::kWindow:
      return around(q, uint64_t(step.a), uint64_t(step.b));
    case Relation::kSinks:
      return {INT64_MIN, lesser(q, step.a - 1)};
    case Relation::kGroup:
      return q >= 0 ? Interval{q, q} : nothing();
    case Relation::kFromZero:
      return q >= 0 ? everything() : nothing();
    case Relation::kSegment:
      return segment_of(program.views[step.data], q);
    case Relation::kPreorder:
      return {INT64_MIN, q};
    default:
      break;
  }
  const int64_t residue = floor_mod(q, step.a);
  if (step.relation == Relation::kResidue) return {residue, residue};
  return around(q, step.relation == Relation::kChunk ? uint64_t(residue) : UINT64_MAX,
                uint64_t(step.a - 1 - residue));
}

// Runs the formula on words of independent bits. `test(i)` gives step i's word, negation included.
PYMASK_CALLS_BACK
template <class Stack, class Test>
PYMASK_SHARED auto evaluate(const Program& program, Stack& stack, Test test) {
  decltype(test(0)) top = 0;
  int depth = 0;
  for (int i = 0; i < program.step_count; ++i) {
    const Step& step = program.steps[i];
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

// The commonest mask: one window over positions, and tests that ignore the query.
struct Band {
  uint64_t left = UINT64_MAX, right = UINT64_MAX;
};

inline bool as_band(const Program& program, Band& band) {
  for (int i = 0; i < program.step_count; ++i) {
    const Step& step = program.steps[i];
    if (i > 0 && step.join != Join::kAnd) return false;
    if (step.ignores_query()) continue;
    if (step.relation != Relation::kWindow || step.coordinate != Coordinate::kPosition ||
        step.negate) {
      return false;
    }
    band = {lesser(band.left, uint64_t(step.a)), lesser(band.right, uint64_t(step.b))};
  }
  return true;
}

}  // namespace pymask
