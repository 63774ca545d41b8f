// Tests that bounds say little about: lists of ranges, tables and trees. For a group of rows,
// each gives exactly the keys that some row sees and those that every row sees.
#pragma once

#include "cpu/bitmap.h"
#include "cpu/key_words.h"

namespace pymask::cpu {

// A word's keys that some of a group's rows see, and that all of them see.
struct Shared {
  uint64_t some, every;

  Shared operator&(Shared other) const { return {some & other.some, every & other.every}; }
  Shared operator|(Shared other) const { return {some | other.some, every | other.every}; }
  Shared operator~() const { return {~every, ~some}; }
};

// kRanges, kSelected and kTable. Neighbouring rows that read the same entry share their work.
class Entries {
 public:
  Entries(const Plane& plane, const Step& step, const Axis& columns, const KeyWords& keys,
          const std::vector<Span>& spans)
      : plane_(plane), step_(step), columns_(columns), keys_(keys), spans_(spans) {
    if (step.relation != Relation::kTable && !counts_values(step, columns)) sort_keys();
  }

  void select(const Token* rows, int64_t count) {
    entries_.clear();
    slot_of_row_.resize(count);
    for (int64_t row = 0; row < count; ++row) {
      const int64_t entry = entry_of(plane_, step_, rows[row]);
      if (entries_.empty() || entries_.back() != entry) entries_.push_back(entry);
      slot_of_row_[row] = entries_.size() - 1;
    }
    if (step_.relation == Relation::kTable) {
      table_bits_.resize(spans_.size() * entries_.size());
      const View& table = plane_.views[step_.data];
      const auto skips = [](int64_t entry, int64_t next) { return next != entry + 1; };
      reads_columns_ =
          table.token_stride == table.width && table.item_stride > table.width &&
          entries_.size() >= kLeastRowsInAColumn && entries_[0] != kNoEntry &&
          std::adjacent_find(entries_.begin(), entries_.end(), skips) == entries_.end();
    } else {
      mark_ranges();
    }
  }

  bool repeats(int64_t row) const { return slot_of_row_[row] == slot_of_row_[row - 1]; }

  // Whether it is cheaply known that no selected row sees any of these columns.
  bool misses(Span columns) const {
    return step_.relation != Relation::kTable && !some_.any(columns);
  }

  // For a table, this also prepares bits() for the word.
  Shared shared(int64_t word) {
    if (step_.relation != Relation::kTable) {
      return {some_.word_from(spans_[word].begin), every_.word_from(spans_[word].begin)};
    }
    Shared shared{0, UINT64_MAX};
    uint64_t* bits = &table_bits_[word * entries_.size()];
    if (reads_columns_) read_columns(word, bits);
    for (size_t slot = 0; slot < entries_.size(); ++slot) {
      if (!reads_columns_) bits[slot] = read_table(entries_[slot], word);
      shared = {shared.some | bits[slot], shared.every & bits[slot]};
    }
    return shared;
  }

  uint64_t bits(int64_t row, int64_t word) const {
    const size_t slot = slot_of_row_[row];
    if (step_.relation == Relation::kTable) return table_bits_[word * entries_.size() + slot];
    return marked_[slot].word_from(spans_[word].begin);
  }

 private:
  static constexpr size_t kLeastRowsInAColumn = 16;

  struct EqualKeys {
    int64_t value;
    Span columns;
  };

  void sort_keys() {
    for (size_t word = 0; word < spans_.size(); ++word) {
      keys_.for_each_stretch(word, [&](const KeyWords::Stretch& stretch) {
        const int64_t first = spans_[word].begin + stretch.first_bit;
        if (!stretch.counts_up) {
          sorted_.push_back({stretch.first_value, {first, first + stretch.length}});
        }
        for (int i = 0; stretch.counts_up && i < stretch.length; ++i) {
          sorted_.push_back({stretch.first_value + i, {first + i, first + i + 1}});
        }
      });
    }
    std::sort(sorted_.begin(), sorted_.end(), [](auto& a, auto& b) { return a.value < b.value; });
  }

  void mark_ranges() {
    const int64_t length = columns_.length, items = plane_.views[step_.data].items;
    const int64_t first = place_of(step_, columns_.token(plane_.sample, 0));
    const bool counted = counts_values(step_, columns_);
    marked_.resize(greater(marked_.size(), entries_.size()));
    some_.reset(length);
    every_.reset(length, UINT64_MAX);
    for (size_t slot = 0; slot < entries_.size(); ++slot) {
      Bitmap& marked = marked_[slot];
      marked.reset(length);
      for (int64_t item = 0; item < items; ++item) {
        const Interval range = listed_range(plane_, step_, entries_[slot], item);
        if (counted) {
          marked.set(overlap(range, first, length));
          continue;
        }
        auto next = std::partition_point(sorted_.begin(), sorted_.end(),
                                         [&](auto& keys) { return keys.value < range.low; });
        for (; next != sorted_.end() && next->value <= range.high; ++next)
          marked.set(next->columns);
      }
      for (size_t i = 0, count = marked.words.size(); i < count; ++i) {
        some_.words[i] |= marked.words[i];
        every_.words[i] &= marked.words[i];
      }
    }
  }

  // Reads a transposed table along its memory, a key at a time.
  void read_columns(int64_t word, uint64_t* bits) const {
    const View& table = plane_.views[step_.data];
    for (int64_t slot = 0, slots = entries_.size(); slot < slots; slot += kWordKeys) {
      const int64_t count = lesser(kWordKeys, slots - slot);
      uint64_t square[kWordKeys] = {};
      keys_.for_each_stretch(word, [&](const KeyWords::Stretch& stretch) {
        for (int i = 0; i < stretch.length; ++i) {
          const int64_t key = wrapping_add(stretch.first_value, stretch.counts_up ? i : 0);
          const int64_t item = block_of(key, step_.key_block, table.items);
          if (item == kNoEntry) continue;
          const Flags column{table.start(plane_.sample, plane_.head) + item * table.item_stride,
                             table.token_stride, table.length, table.width, table.magnitude_bits()};
          read_flags(column, entries_[slot], count,
                     [&](int64_t, uint64_t flags) { square[stretch.first_bit + i] = flags; });
        }
      });
      transpose(square);
      std::copy_n(square, count, bits + slot);
    }
  }

  uint64_t read_table(int64_t entry, int64_t word) const {
    if (entry == kNoEntry) return 0;
    const View& table = plane_.views[step_.data];
    const int64_t block = step_.key_block;
    uint64_t bits = 0;
    keys_.for_each_stretch(word, [&](const KeyWords::Stretch& stretch) {
      if (!stretch.counts_up) {
        if (table_holds(plane_, step_, entry, stretch.first_value)) bits |= stretch.bits();
      } else if (block == 1) {
        const Flags line{table.start(plane_.sample, plane_.head) + entry * table.token_stride,
                         table.item_stride, table.items, table.width, table.magnitude_bits()};
        read_flags(line, stretch.first_value, stretch.length,
                   [&](int64_t, uint64_t flags) { bits |= flags << stretch.first_bit; });
      } else {
        for (int64_t begin = 0, end; begin < stretch.length; begin = end) {
          const int64_t key = wrapping_add(stretch.first_value, begin);
          end = lesser<int64_t>(begin + block - floor_mod(key, block), stretch.length);
          if (table_holds(plane_, step_, entry, key)) {
            bits |= bits_of<uint64_t>({begin, end}) << stretch.first_bit;
          }
        }
      }
    });
    return bits;
  }

  const Plane& plane_;
  const Step& step_;
  const Axis& columns_;
  const KeyWords& keys_;
  const std::vector<Span>& spans_;
  bool reads_columns_ = false;
  std::vector<EqualKeys> sorted_;
  std::vector<int64_t> entries_;
  std::vector<size_t> slot_of_row_;
  std::vector<uint64_t> table_bits_;
  std::vector<Bitmap> marked_;
  Bitmap some_, every_;
};

// kAncestor on counted columns. It climbs from the rows, 64 nodes at a step.
class Ancestors {
 public:
  Ancestors(const Plane& plane, const Step& step)
      : start_(tree_start(plane, step)), nodes_(plane.views[step.data].length) {
    for (int64_t node = 0; node < int64_t(nodes_.size()); ++node) {
      const int64_t given = plane.at(step.data, node, kParent);
      const int64_t parent = 0 <= given && given < node ? given : -1;
      const bool near = parent >= node / kWordKeys * kWordKeys;
      nodes_[node] = near ? nodes_[parent] : Node{0, parent};
      nodes_[node].lineage |= uint64_t(1) << node % kWordKeys;
    }
  }

  void select(const Token* rows, int64_t count) {
    rows_ = rows;
    row_count_ = count;
    climbed_ = false;
  }

  // Of the 64 keys from `position` on, the nodes that some row sees. Calls go from left to right.
  uint64_t some(int64_t position) {
    const Span inside = overlap(tree(), position, kWordKeys);
    if (inside.begin == inside.end) return 0;
    const int64_t first_node = int64_t(distance(start_, position + inside.begin));
    if (!climbed_) climb(first_node);
    return seen_.word_from(first_node) << inside.begin;
  }

  int64_t start() const { return start_; }

 private:
  struct Node {
    uint64_t lineage;  // itself and its ancestors among its own 64 nodes
    int64_t above;     // its nearest ancestor before those
  };

  Interval tree() const {
    return nodes_.empty() ? nothing() : around(start_, 0, nodes_.size() - 1);
  }

  void climb(int64_t lowest) {
    climbed_ = true;
    seen_.reset(nodes_.size());
    for (int64_t row = 0; row < row_count_; ++row) {
      if (!tree().contains(rows_[row].position)) continue;
      for (int64_t node = rows_[row].position - start_; node >= lowest; node = nodes_[node].above) {
        uint64_t& seen = seen_.words[node / kWordKeys];
        if (seen >> node % kWordKeys & 1) break;
        seen |= nodes_[node].lineage;
      }
    }
  }

  int64_t start_;
  std::vector<Node> nodes_;
  const Token* rows_ = nullptr;
  int64_t row_count_ = 0;
  bool climbed_ = false;
  Bitmap seen_;
};

}  // namespace pymask::cpu
