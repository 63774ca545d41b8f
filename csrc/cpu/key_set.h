// A set of columns, as its words that are not empty.
#pragma once

#include <utility>
#include <vector>

#include "cpu/flags.h"

namespace pymask::cpu {

struct KeyWord {
  bool operator==(KeyWord other) const { return index == other.index && bits == other.bits; }

  int64_t index;
  uint64_t bits;
};

using KeySet = std::vector<KeyWord>;  // ascending

// A sink for produce_rows. It fills `keys`, and then calls `done`.
template <class Done>
struct KeySetSink {
  void fill(Span cells, bool seen) {
    for (int64_t begin = cells.begin, end; seen && begin < cells.end; begin = end) {
      end = lesser((begin / kWordKeys + 1) * kWordKeys, cells.end);
      expand({begin, end}, bits_below<uint64_t>(end - begin));
    }
  }
  void expand(Span cells, uint64_t bits) {
    if (!std::exchange(has_begun, true)) keys.clear();
    if (!bits) return;
    const int64_t index = cells.begin / kWordKeys;
    if (keys.empty() || keys.back().index != index) keys.push_back({index, 0});
    keys.back().bits |= bits << cells.begin % kWordKeys;
  }
  void finish() {
    if (!has_begun) keys.clear();
    done();
  }
  bool repeat() { return done(), true; }

  KeySet& keys;
  Done done;
  bool has_begun = false;
};

template <class Done>
KeySetSink(KeySet&, Done) -> KeySetSink<Done>;

// Calls visit(index, bits of one, bits of the other) for each word that either has.
template <class Visit>
void for_each_word(const KeySet& one, const KeySet& other, const Visit& visit) {
  auto left = one.begin(), right = other.begin();
  while (left != one.end() || right != other.end()) {
    const int64_t index = lesser(left == one.end() ? INT64_MAX : left->index,
                                 right == other.end() ? INT64_MAX : right->index);
    const uint64_t first = left != one.end() && left->index == index ? left++->bits : 0;
    const uint64_t second = right != other.end() && right->index == index ? right++->bits : 0;
    visit(index, first, second);
  }
}

template <class Visit>
void for_each_key(KeyWord word, const Visit& visit) {
  for (; word.bits; word.bits &= word.bits - 1) {
    visit(word.index * kWordKeys + __builtin_ctzll(word.bits));
  }
}

// Sets bit i of `out` if the i-th key of `among` is in `keys`.
inline void mark_among(const KeySet& among, const KeySet& keys, uint64_t* out) {
  int64_t place = 0;
  for_each_word(among, keys, [&](int64_t, uint64_t left, uint64_t seen) {
    while (left) {
      const uint64_t rest = left & (left + (left & (~left + 1))), run = left ^ rest;
      const uint64_t bits = (seen & run) >> __builtin_ctzll(run);
      const int shift = place % kWordKeys, length = count_bits(run);
      out[place / kWordKeys] |= bits << shift;
      if (shift + length > kWordKeys) out[place / kWordKeys + 1] |= bits >> (kWordKeys - shift);
      place += length;
      left = rest;
    }
  });
}

}  // namespace pymask::cpu
