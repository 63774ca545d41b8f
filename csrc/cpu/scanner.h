// Answers three questions about a group of one plane's rows, from the cheapest to the dearest:
// which columns bounds decide, what the rows share in an undecided word, and one row's bits there.
#pragma once

#include <optional>

#include "cpu/scattered.h"

namespace pymask::cpu {

constexpr int64_t kMostGroupRows = 128;

class Scanner {
 public:
  // No word crosses a multiple of `tile_columns`.
  Scanner(const Geometry& geometry, const Plane& plane, int64_t tile_columns)
      : geometry_(geometry), plane_(plane), steps_(plane.step_count()), tests_(steps_) {
    const int64_t columns = geometry.columns.length;
    for (int64_t tile = 0; tile < columns; tile += tile_columns) {
      const int64_t end = lesser(tile + tile_columns, columns);
      for (int64_t begin = tile; begin < end; begin += kWordKeys) {
        spans_.push_back({begin, lesser(begin + kWordKeys, end)});
      }
    }
    levels_.emplace_back(spans_.size() * steps_);
    for_each_test([&](int i, const Step& step, Test& test) {
      int twin = 0;
      while (twin < i && !have_same_keys(plane_.steps[twin], step)) ++twin;
      test.keys = twin < i ? tests_[twin].keys : KeyWords(plane_, step, geometry.columns, spans_);
      if (step.scattered) test.entries.emplace(plane_, step, geometry.columns, test.keys, spans_);
      if (step.relation == Relation::kAncestor && !geometry.columns.listed()) {
        test.ancestors.emplace(plane_, step);
      }
      for (size_t word = 0; word < spans_.size(); ++word) {
        levels_[0][word * steps_ + i] = test.keys.bounds(word);
      }
    });
    for (int64_t nodes = spans_.size(); nodes > 1; nodes = ceil_div(nodes, 2)) {
      std::vector<Bounds> above(ceil_div(nodes, 2) * steps_);
      for (int64_t node = 0; node < nodes; ++node) {
        for (int i = 0; i < steps_; ++i) {
          above[node / 2 * steps_ + i].add(levels_.back()[node * steps_ + i]);
        }
      }
      levels_.push_back(std::move(above));
    }
  }

  Scanner(const Scanner&) = delete;

  Span columns_of(int64_t word) const { return spans_[word]; }
  Span columns_of(Span words) const {
    return {spans_[words.begin].begin, spans_[words.end - 1].end};
  }

  // Selects up to kMostGroupRows rows.
  void select(Span rows) {
    loops::poll();
    const int64_t count = selected_ = rows.end - rows.begin;
    for (int64_t i = 0; i < count; ++i)
      rows_[i] = geometry_.rows.token(plane_.sample, rows.begin + i);
    for_each_test([&](int, const Step& step, Test& test) {
      Bounds bounds;
      for (int64_t i = 0; i < count; ++i) {
        bounds.add(test.sides[i] = test.keys.renumbered(query_side(plane_, step, rows_[i])));
      }
      test.bounds = bounds;
      if (test.entries) test.entries->select(rows_, count);
      if (test.ancestors) test.ancestors->select(rows_, count);
    });
  }

  // Whether every test gives a row what it gives the one above. `row` counts as in bits().
  bool repeats(int64_t row) const {
    for (int i = 0; row > 0 && i < steps_; ++i) {
      if (plane_.steps[i].relation == Relation::kMerge) continue;
      const Test& test = tests_[i];
      const Interval own = test.sides[row], above = test.sides[row - 1];
      if (own.low != above.low || own.high != above.high) return false;
      if (test.entries && !test.entries->repeats(row)) return false;
    }
    return row > 0;
  }

  // Covers the words from left to right with calls of visit(words, state), by bisection. A span
  // that is kPartial is a few undecided words. Spans for which skip(words) holds are left out.
  template <class Skip, class Visit>
  void scan(const Skip& skip, const Visit& visit) const {
    uint32_t stack[kMaxDepth];
    const int top = int(levels_.size()) - 1;
    const int64_t count = spans_.size();
    int level = top, undecided = 0;
    for (int64_t word = 0; word < count;) {
      const Span words{word, lesser(word + (int64_t(1) << level), count)};
      if (!skip(words)) {
        const Bounds* keys = &levels_[level][(word >> level) * steps_];
        const TileState state = classify(plane_, stack, [&](int i) {
          const Test& test = tests_[i];
          const bool is_missed = test.entries && test.entries->misses(columns_of(words));
          return is_missed ? 0 : verdict_of(plane_.steps[i], test.bounds, keys[i]);
        });
        // Where bounds keep failing, halving only costs time.
        if (state == kPartial && level > lesser(undecided / 4, 4)) {
          --level;
          continue;
        }
        undecided = state == kPartial ? undecided + 1 : 0;
        visit(words, state);
      }
      word = words.end;
      level = lesser(top, __builtin_ctzll(word));
    }
  }

  // `some` may hold too many keys and `every` too few, unless `exact` comes back true.
  Shared shared(int64_t word, bool& exact) {
    Shared stack[kMaxDepth];
    const uint64_t all = all_of(spans_[word]);
    int doubt = 0;  // two tests that vary by row may hold on different rows
    const Shared whole = evaluate(plane_, stack, [&](int i) {
      Test& test = tests_[i];
      const Shared own = shared_in(test, word);
      if ((own.some ^ own.every) & all) doubt += test.entries || test.ancestors ? 1 : 2;
      return plane_.steps[i].negate ? ~own : own;
    });
    exact = doubt < 2;
    return whole & Shared{all, all};
  }

  // Of the selected rows, which must be at most 64, at least those that see a key of the word.
  uint64_t rows_seeing(int64_t word) const {
    uint64_t stack[kMaxDepth];
    return evaluate(plane_, stack, [&](int i) {
      const Test& test = tests_[i];
      const bool is_unknown = test.entries || plane_.steps[i].negate;
      return is_unknown ? UINT64_MAX : test.keys.rows_meeting(word, test.sides, selected_);
    });
  }

  // `row` counts from the first selected row. It follows a call of shared() for the word.
  uint64_t bits(int64_t row, int64_t word) const {
    uint64_t stack[kMaxDepth];
    return all_of(spans_[word]) & evaluate(plane_, stack, [&](int i) {
             const Test& test = tests_[i];
             const uint64_t holds = test.entries ? test.entries->bits(row, word)
                                                 : test.keys.bits_meeting(word, test.sides[row]);
             return plane_.steps[i].negate ? ~holds : holds;
           });
  }

 private:
  struct Test {
    Bounds bounds;  // of the selected rows
    KeyWords keys;
    std::optional<Entries> entries;
    std::optional<Ancestors> ancestors;
    Interval sides[kMostGroupRows];
  };

  template <class Visit>
  void for_each_test(const Visit& visit) {
    for (int i = 0; i < steps_; ++i) {
      if (plane_.steps[i].relation != Relation::kMerge) visit(i, plane_.steps[i], tests_[i]);
    }
  }

  Shared shared_in(Test& test, int64_t word) {
    if (test.entries) return test.entries->shared(word);
    const Bounds& rows = test.bounds;
    uint64_t some;
    if (test.ancestors) {
      const int64_t position = geometry_.columns.token(plane_.sample, spans_[word].begin).position;
      some = test.ancestors->some(position);
      if (position < test.ancestors->start()) {
        const Interval context{INT64_MIN, lesser(test.ancestors->start() - 1, rows.hull.high)};
        some |= bits_of<uint64_t>(overlap(context, position, kWordKeys));
      }
    } else {
      some = test.keys.bits_meeting(word, rows.hull);
    }
    return {some, some && rows.complete ? test.keys.bits_reaching(word, rows.core, some) : 0};
  }

  const Geometry& geometry_;
  const Plane plane_;
  const int steps_;
  std::vector<Span> spans_;  // the columns of each word
  std::vector<Test> tests_;
  std::vector<std::vector<Bounds>> levels_;  // a node of level n covers 2^n words
  Token rows_[kMostGroupRows];
  int64_t selected_ = 0;  // how many of those
};

}  // namespace pymask::cpu
