// One test's view of the keys, in words of up to 64 neighbours.
#pragma once

#include <unordered_map>
#include <vector>

#include "core/bounds.h"
#include "cpu/flags.h"
#include "runtime/loops.h"

namespace pymask::cpu {

inline uint64_t all_of(Span columns) { return bits_below<uint64_t>(columns.end - columns.begin); }

// Whether a step's source gives neighbouring columns neighbouring places.
inline bool counts_places(const Step& step, const Axis& columns) {
  return step.key.reads == Reads::kIndex || step.key.reads == Reads::kAtIndex || !columns.listed();
}

inline int64_t place_of(const Step& step, Token token) {
  const bool by_index = step.key.reads == Reads::kIndex || step.key.reads == Reads::kAtIndex;
  return by_index ? token.index : token.position;
}

// Whether the keys' values are their places, and so need no reading.
inline bool counts_values(const Step& step, const Axis& columns) {
  return step.key.view == kNoView && keeps_key_value(step.relation) && counts_places(step, columns);
}

// Whether two steps give every key the same interval.
inline bool have_same_keys(const Step& one, const Step& other) {
  const auto is_plain = [](const Step& step) {
    return step.relation != Relation::kMerge && step.key.view == kNoView &&
           keeps_key_value(step.relation);
  };
  return is_plain(one) && is_plain(other) && one.key.reads == other.key.reads;
}

class KeyWords {
 public:
  // Neighbouring keys whose values are equal, or count up by one.
  struct Stretch {
    int64_t first_value;
    uint8_t first_bit, length;
    bool counts_up;

    uint64_t bits() const { return bits_below<uint64_t>(length) << first_bit; }
  };

  KeyWords() = default;

  KeyWords(const Plane& plane, const Step& step, const Axis& columns,
           const std::vector<Span>& spans)
      : has_intervals_(step.relation == Relation::kAncestor) {
    const bool is_equality = step.relation == Relation::kSameGroup ||
                             (step.relation == Relation::kBand && !step.left && !step.right);
    read(plane, step, columns, spans, false);
    // Ids in no order give every tile wide bounds. Numbered by first appearance, they are sorted.
    if (is_equality && step.key.view != kNoView && !ascends_)
      read(plane, step, columns, spans, true);
  }

  const Bounds& bounds(int64_t word) const { return words_[word].bounds; }

  // A query's interval, in the numbering that the keys have here.
  Interval renumbered(Interval side) {
    if (labels_.empty() || side.empty()) return side;
    if (side.low != last_id_) {
      const auto found = labels_.find(last_id_ = side.low);
      last_label_ = found == labels_.end() ? nothing() : only(found->second);
    }
    return last_label_;
  }

  // The keys whose intervals start at or before `ends.high`, and end at or after `ends.low`.
  // Keys outside `wanted` may be left out.
  uint64_t bits_reaching(int64_t index, Interval ends, uint64_t wanted = UINT64_MAX) const {
    const Word& word = words_[index];
    const Bounds& bounds = word.bounds;
    if (ends.high < bounds.hull.low || bounds.hull.high < ends.low) return 0;
    if (bounds.core.low <= ends.high && ends.low <= bounds.core.high) return word.present;
    uint64_t bits = 0;
    if (word.stretches == kIrregular) {
      const int64_t* lows = &values_[word.first];
      const int64_t* highs = lows + (has_intervals_ ? kWordKeys : 0);
      const auto compare = [&](uint64_t i) {
        bits |= uint64_t((lows[i] <= ends.high) & (ends.low <= highs[i])) << i;
      };
      if (__builtin_popcountll(wanted) <= kMostStretches) {
        for (; wanted; wanted &= wanted - 1) compare(__builtin_ctzll(wanted));
      } else {
        for (uint64_t i = 0; i < kWordKeys; ++i) compare(i);
      }
    } else {
      for_each_stretch(index, [&](const Stretch& stretch) {
        if (stretch.counts_up) {
          // It has no branch, since the pages of a cache come in no order.
          const int64_t first = stretch.first_value, low = greater(ends.low, first);
          const int64_t high = lesser(ends.high, around(first, 0, stretch.length - 1).high);
          const uint64_t run = UINT64_MAX >> (63 - distance(low, high)) % kWordKeys;
          bits |= (run & -uint64_t(low <= high))
                  << (stretch.first_bit + distance(first, low)) % kWordKeys;
        } else if (ends.contains(stretch.first_value)) {
          bits |= stretch.bits();
        }
      });
    }
    return word.present & bits;
  }

  uint64_t bits_meeting(int64_t word, Interval side) const {
    return side.empty() ? 0 : bits_reaching(word, side);
  }

  // Of up to 64 rows, at least those whose sides meet a key of the word. The pages of a cache
  // come in no order, so a word's bounds take in many rows that none of its stretches meets.
  uint64_t rows_meeting(int64_t index, const Interval* sides, int64_t count) const {
    if (words_[index].stretches < 2) return UINT64_MAX;
    uint64_t rows = 0;
    for_each_stretch(index, [&](const Stretch& stretch) {
      const Interval keys =
          around(stretch.first_value, 0, stretch.counts_up * (stretch.length - 1));
      for (uint64_t i = 0; i < uint64_t(count); ++i) {
        rows |= uint64_t((sides[i].low <= keys.high) & (keys.low <= sides[i].high)) << i;
      }
    });
    return rows;
  }

  // Covers the keys that have a value, where each has a single one.
  template <class Visit>
  void for_each_stretch(int64_t index, const Visit& visit) const {
    const Word& word = words_[index];
    if (word.stretches != kIrregular) {
      for (int i = 0; i < word.stretches; ++i) visit(stretches_[word.first + i]);
      return;
    }
    for (uint64_t left = word.present; left; left &= left - 1) {
      const int bit = __builtin_ctzll(left);
      visit(Stretch{values_[word.first + bit], uint8_t(bit), 1, false});
    }
  }

 private:
  // Past this many stretches, comparing all 64 values is quicker.
  static constexpr int kMostStretches = 8, kIrregular = -1;

  struct Word {
    Bounds bounds;
    uint64_t present = 0;
    size_t first = 0;  // in stretches_, or in values_ if irregular
    int stretches = 0;
  };

  void read(const Plane& plane, const Step& step, const Axis& columns,
            const std::vector<Span>& spans, bool renumber) {
    words_.assign(spans.size(), Word());
    stretches_.clear();
    values_.clear();
    for (size_t index = 0; index < spans.size(); ++index) {
      if (index % 4096 == 4095) loops::poll();
      Word& word = words_[index];
      const int64_t count = spans[index].end - spans[index].begin;
      const int64_t first = place_of(step, columns.token(plane.sample, spans[index].begin));
      if (counts_values(step, columns)) {
        const Interval values = around(first, 0, count - 1);
        word = {
            {values, {values.high, values.low}, true}, all_of(spans[index]), stretches_.size(), 1};
        stretches_.push_back({first, 0, uint8_t(count), true});
      } else if (step.relation == Relation::kKeyFlag && counts_places(step, columns)) {
        read_flags(flags_of(plane.views[step.key.view], plane.sample, plane.head), first, count,
                   [&](int64_t, uint64_t bits) { word.present = bits; });
        if (word.present) word.bounds.add(only(0));
        word.bounds.complete = word.present == all_of(spans[index]);
      } else {
        Interval sides[kWordKeys];
        for (int64_t i = 0; i < count; ++i) {
          sides[i] = key_side(plane, step, columns.token(plane.sample, spans[index].begin + i));
          if (renumber && !sides[i].empty()) sides[i] = label(sides[i].low);
        }
        describe(word, sides, count);
      }
    }
  }

  Interval label(int64_t id) {
    if (labels_.empty() || id != last_id_) {
      last_label_ = only(labels_.try_emplace(last_id_ = id, labels_.size()).first->second);
    }
    return last_label_;
  }

  void describe(Word& word, const Interval* sides, int64_t count) {
    Bounds bounds;
    uint64_t present = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (sides[i].empty()) continue;
      present |= uint64_t(1) << i;
      bounds.add(sides[i]);
      ascends_ &= latest_ <= sides[i].low;
      latest_ = sides[i].low;
    }
    bounds.complete = present == bits_below<uint64_t>(count);
    word = {bounds, present, stretches_.size(), 0};
    if (!has_intervals_ && find_stretches(word, sides, count)) return;
    stretches_.resize(word.first);
    word.stretches = kIrregular;
    word.first = values_.size();
    values_.resize(word.first + (has_intervals_ ? 2 : 1) * kWordKeys);
    for (int64_t i = 0; i < count; ++i) {
      values_[word.first + i] = sides[i].low;
      if (has_intervals_) values_[word.first + kWordKeys + i] = sides[i].high;
    }
  }

  bool find_stretches(Word& word, const Interval* sides, int64_t count) {
    for (int64_t begin = 0, end; begin < count; begin = end) {
      end = begin + 1;
      if (sides[begin].empty()) continue;
      if (++word.stretches > kMostStretches) return false;
      const int64_t first = sides[begin].low;
      const auto follows = [&](int64_t rise) {
        return end < count && !sides[end].empty() && sides[end].low >= first &&
               distance(first, sides[end].low) == uint64_t(rise * (end - begin));
      };
      const bool counts_up = follows(1);
      while (follows(counts_up)) ++end;
      stretches_.push_back({first, uint8_t(begin), uint8_t(end - begin), counts_up});
    }
    return true;
  }

  bool has_intervals_ = false, ascends_ = true;
  int64_t latest_ = INT64_MIN;
  std::vector<Word> words_;
  std::vector<Stretch> stretches_;
  std::vector<int64_t> values_;
  std::unordered_map<int64_t, int64_t> labels_;
  int64_t last_id_ = 0;
  Interval last_label_ = nothing();
};

}  // namespace pymask::cpu
