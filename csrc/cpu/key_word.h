// One test's view of up to 64 neighbouring keys.
#pragma once

#include <vector>

#include "../bounds.h"

namespace pymask::cpu {

constexpr int64_t kWordKeys = 64;

// Calls take(word, bits) for each 64 of `count` tokens. A bit is set if its token exists and is
// non-zero.
template <class Take>
void read_nonzero(const View view, int64_t sample, int64_t first, int64_t count, const Take& take) {
  const Span held = overlap({0, view.length - 1}, first, count);
  const char* const row = view.address(sample, 0);
  with_width(view.width, [&](auto type) {
    using Bits = decltype(type);
    const Bits magnitude = Bits(view.magnitude_bits());
    const bool in_runs = view.token_stride == sizeof(Bits) && view.length >= kWordKeys;
    for (int64_t start = 0; start < count; start += kWordKeys) {
      const int64_t begin = greater(start, held.begin), end = lesser(start + kWordKeys, held.end);
      if (in_runs && begin < end) {
        // Padding comes in long runs. This vectorised test covers 64 tokens that include these.
        const char* tokens = row + lesser(first + begin, view.length - kWordKeys) * sizeof(Bits);
        const uint64_t repeated = read<Bits>(tokens) * (UINT64_MAX / Bits(-1));
        uint64_t differences = 0;
#pragma GCC unroll 4
        for (size_t byte = 0; byte < kWordKeys * sizeof(Bits); byte += 8) {
          differences |= read<uint64_t>(tokens + byte) ^ repeated;
        }
        if (!differences) {
          const uint64_t all = UINT64_MAX >> (kWordKeys - (end - begin)) << (begin - start);
          take(start / kWordKeys, repeated & magnitude ? all : 0);
          continue;
        }
      }
      uint64_t bits = 0;
      for (int64_t i = begin; i < end; ++i) {
        const Bits value = read<Bits>(row + (first + i) * view.token_stride);
        bits |= uint64_t((value & magnitude) != 0) << (i - start);
      }
      take(start / kWordKeys, bits);
    }
  });
}

class KeyWord {
 public:
  KeyWord() = default;

  KeyWord(const Program& program, const Step& step, int64_t sample, int64_t first, int64_t count) {
    const uint64_t all = bits_below<uint64_t>(count);
    if (step.relation == Relation::kValid) {
      read_nonzero(program.views[step.data], sample, first, count,
                   [&](int64_t, uint64_t bits) { present_ = bits; });
      if (present_) values_ = {0, 0};
    } else if (step.coordinate != Coordinate::kTable && step.relation != Relation::kResidue &&
               step.relation != Relation::kPreorder) {
      present_ = all;
      values_ = around(key_value(program, step, sample, first).value, 0, count - 1);
    } else {
      read_each(program, step, sample, first, count);
    }
    complete_ = present_ == all;
  }

  Bounds bounds() const { return {values_, everything(), complete_}; }

  uint64_t bits_within(Interval accepted) const {
    if (accepted.low <= values_.low && values_.high <= accepted.high) return present_;
    if (accepted.high < values_.low || values_.high < accepted.low) return 0;
    if (irregular_.empty()) {
      return present_ & bits_of<uint64_t>(overlap(accepted, values_.low, kWordKeys));
    }
    uint64_t bits = 0;
    for (uint64_t i = 0; i < kWordKeys; ++i) {
      bits |= uint64_t((accepted.low <= irregular_[i]) & (irregular_[i] <= accepted.high)) << i;
    }
    return present_ & bits;
  }

 private:
  void read_each(const Program& program, const Step& step, int64_t sample, int64_t first,
                 int64_t count) {
    int64_t each[kWordKeys] = {};
    Bounds bounds;
    bool counts_up = true;
    for (int64_t i = 0; i < count; ++i) {
      const Value key = key_value(program, step, sample, wrapping_add(first, i));
      each[i] = key.value;
      present_ |= uint64_t(key.present) << i;
      bounds.add_key(key);
      counts_up &= key.present & (key.value == wrapping_add(each[0], i));
    }
    values_ = bounds.hull;
    if (values_.low < values_.high && !(counts_up && each[0] == values_.low)) {
      irregular_.assign(each, each + kWordKeys);
    }
  }

  uint64_t present_ = 0;
  bool complete_ = true;
  Interval values_ = nothing();
  std::vector<int64_t> irregular_;  // empty where the values are equal or count up by one
};

}  // namespace pymask::cpu
