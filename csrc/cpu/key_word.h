// One test's view of up to 64 neighbouring keys.
#pragma once

#include <vector>

#include "../bounds.h"

namespace pymask::cpu {

constexpr int64_t kWordKeys = 64;

// Bit i says whether the token at first + i exists and is non-zero.
inline uint64_t nonzero_bits(const View& view, int64_t sample, int64_t first, int64_t count) {
  const Span held = overlap({0, view.length - 1}, first, count);
  const int64_t length = held.end - held.begin;
  if (length == 0) return 0;
  const char* start = view.address(sample, first + held.begin);
  // 64 tokens that include all of these: at the tensor's end, its last 64.
  const int64_t stretch = lesser(first + held.begin, view.length - kWordKeys);
  return with_width(view.width, [&](auto type) -> uint64_t {
    using Bits = decltype(type);
    const Bits magnitude = Bits(view.magnitude_bits());
    if (view.token_stride == sizeof(Bits) && stretch >= 0) {
      // Padding comes in long runs, and these two reductions vectorise.
      Bits in_any = 0, in_all = magnitude;
      for (int64_t i = 0; i < kWordKeys; ++i) {
        const Bits value = read<Bits>(view.address(sample, stretch) + i * sizeof(Bits));
        in_any |= value;
        in_all &= value;
      }
      if (in_all) return bits_of<uint64_t>(held);
      if (!in_any) return 0;
    }
    uint64_t bits = 0;
    for (int64_t i = 0; i < length; ++i) {
      bits |= uint64_t((read<Bits>(start + i * view.token_stride) & magnitude) != 0) << i;
    }
    return bits << held.begin;
  });
}

class KeyWord {
 public:
  KeyWord() = default;

  KeyWord(const Program& program, const Step& step, int64_t sample, int64_t first, int64_t count) {
    const uint64_t all = bits_below<uint64_t>(count);
    if (step.relation == Relation::kValid) {
      present_ = nonzero_bits(program.views[step.data], sample, first, count);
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
