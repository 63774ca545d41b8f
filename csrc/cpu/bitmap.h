// A line of bits that can be read from any offset.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/flags.h"

namespace pymask::cpu {

struct Bitmap {
  // The spare word lets a read start in the last one.
  void reset(int64_t length, uint64_t word = 0) { words.assign(length / kWordKeys + 2, word); }

  void set(Span bits) {
    if (bits.begin >= bits.end) return;
    const int64_t first = bits.begin / kWordKeys, last = (bits.end - 1) / kWordKeys;
    const uint64_t head = UINT64_MAX << bits.begin % kWordKeys;
    const uint64_t tail = bits_below<uint64_t>(bits.end - last * kWordKeys);
    if (first == last) {
      words[first] |= head & tail;
      return;
    }
    words[first] |= head;
    std::fill(&words[first + 1], &words[last], UINT64_MAX);
    words[last] |= tail;
  }

  // It may also answer for the rest of the first and the last word.
  bool any(Span bits) const {
    return std::any_of(&words[bits.begin / kWordKeys], &words[(bits.end - 1) / kWordKeys + 1],
                       [](uint64_t word) { return word != 0; });
  }

  uint64_t word_from(int64_t bit) const {
    const uint64_t index = uint64_t(bit) / kWordKeys, shift = uint64_t(bit) % kWordKeys;
    return words[index] >> shift | words[index + 1] << 1 << (kWordKeys - 1 - shift);
  }

  std::vector<uint64_t> words;
};

}  // namespace pymask::cpu
