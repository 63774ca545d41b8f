// Answers two questions about one sample: which columns are decided for a group of rows, and
// what the bits of an undecided word are.
#pragma once

#include <vector>

#include "key_word.h"

namespace pymask::cpu {

constexpr int64_t kGroupRows = 64;

class SampleIndex {
 public:
  // No word crosses a multiple of `tile_columns`.
  SampleIndex(const Program& program, int64_t sample, int64_t tile_columns)
      : program_(program),
        sample_(sample),
        steps_(program.step_count),
        tile_columns_(tile_columns),
        words_per_tile_(ceil_div(tile_columns, kWordKeys)),
        word_count_(program.columns.length / tile_columns * words_per_tile_ +
                    ceil_div(program.columns.length % tile_columns, kWordKeys)),
        words_(word_count_ * steps_),
        accepted_(kGroupRows * steps_),
        row_bounds_(steps_) {
    read_keys();
    for (int64_t nodes = word_count_; nodes > 1; nodes = ceil_div(nodes, 2)) {
      std::vector<Bounds> above(ceil_div(nodes, 2) * steps_);
      for (int64_t node = 0; node < nodes; ++node) {
        for (int i = 0; i < steps_; ++i) {
          above[node / 2 * steps_ + i].add(levels_.back()[node * steps_ + i]);
        }
      }
      levels_.push_back(std::move(above));
    }
  }

  int64_t tile_of(int64_t word) const { return word / words_per_tile_; }

  Span columns_of(int64_t word) const {
    const int64_t tile_start = tile_of(word) * tile_columns_;
    const int64_t begin = tile_start + word % words_per_tile_ * kWordKeys;
    return {begin,
            lesser(lesser(begin + kWordKeys, tile_start + tile_columns_), program_.columns.length)};
  }

  // Selects up to kGroupRows rows.
  void select(Span rows) {
    row_bounds_.assign(steps_, Bounds{});
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t position = program_.rows.position(sample_, row);
      Interval* accepted = &accepted_[(row - rows.begin) * steps_];
      for (int i = 0; i < steps_; ++i) {
        if (program_.steps[i].relation == Relation::kMerge) continue;
        accepted[i] = accepted_keys(program_, program_.steps[i], sample_, position);
        row_bounds_[i].add_query(accepted[i]);
      }
    }
  }

  // Covers the words from left to right with calls of visit(words, state), by bisection. A span
  // that is kMixed is one undecided word. Spans for which skip(words) holds are left out.
  template <class Skip, class Visit>
  void scan(const Skip& skip, const Visit& visit) const {
    uint32_t stack[kMaxSteps];
    const int top = int(levels_.size()) - 1;
    int level = top;
    for (int64_t word = 0; word < word_count_;) {
      const Span words{word, lesser(word + (int64_t(1) << level), word_count_)};
      if (!skip(words)) {
        const Bounds* keys = &levels_[level][(word >> level) * steps_];
        const TileState state = classify(program_, stack, row_bounds_.data(), keys);
        if (state == kMixed && level > 0) {
          --level;
          continue;
        }
        visit(words, state);
      }
      word = words.end;
      level = lesser(top, __builtin_ctzll(word));
    }
  }

  // `row` counts from the first selected row. Bits past the word's last key are arbitrary.
  uint64_t bits(int64_t row, int64_t word) const {
    uint64_t stack[kMaxSteps];
    const Interval* accepted = &accepted_[row * steps_];
    const KeyWord* keys = &words_[word * steps_];
    return evaluate(program_, stack, [&](int i) {
      const uint64_t holds = keys[i].bits_within(accepted[i]);
      return program_.steps[i].negate ? ~holds : holds;
    });
  }

 private:
  void read_keys() {
    std::vector<Bounds>& bounds = levels_.emplace_back(words_.size());
    for (int64_t word = 0; word < word_count_; ++word) {
      const Span columns = columns_of(word);
      const int64_t first = program_.columns.position(sample_, columns.begin);
      for (int i = 0; i < steps_; ++i) {
        if (program_.steps[i].relation == Relation::kMerge) continue;
        KeyWord& keys = words_[word * steps_ + i];
        keys = KeyWord(program_, program_.steps[i], sample_, first, columns.end - columns.begin);
        bounds[word * steps_ + i] = keys.bounds();
      }
    }
  }

  const Program& program_;
  const int64_t sample_;
  const int steps_;
  const int64_t tile_columns_, words_per_tile_, word_count_;
  std::vector<KeyWord> words_;
  std::vector<std::vector<Bounds>> levels_;  // a node of level n covers 2^n words
  std::vector<Interval> accepted_;
  std::vector<Bounds> row_bounds_;
};

}  // namespace pymask::cpu
