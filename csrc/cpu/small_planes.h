// Evaluates planes of up to 64 x 64 cells, a word to a row. In a large batch of those, setting up a
// Scanner for each would cost many times more than its cells.
#pragma once

#include <algorithm>

#include "cpu/key_words.h"

namespace pymask::cpu {

class SmallPlanes {
 public:
  static bool suit(const Program& program) {
    const Step* steps = reinterpret_cast<const Step*>(program.tables + program.layout.steps_at());
    const auto has_intervals = [](const Step& step) {
      return step.scattered || step.relation == Relation::kAncestor;
    };
    return program.planes() >= kFewestPlanes && program.layout.most_steps <= kMostSteps &&
           greater(program.rows.length, program.columns.length) <= kWordKeys &&
           std::none_of(steps, steps + program.layout.steps, has_intervals);
  }

  explicit SmallPlanes(const Geometry& geometry)
      : geometry_(geometry),
        rows_(geometry.rows.length),
        columns_(geometry.columns.length),
        is_counted_(geometry.rows.placing == Placing::kCounted &&
                    geometry.columns.placing == Placing::kCounted),
        is_square_(is_counted_ && rows_ == columns_ &&
                   geometry.rows.first == geometry.columns.first &&
                   geometry.rows.offset == geometry.columns.offset) {}

  // Each row's word, until the next call. Bits past the last column are arbitrary.
  const uint64_t* rows_of(const Plane& plane) {
    const bool is_known = plane.formula == formula_ && is_counted_;
    formula_ = plane.formula;
    for (int i = 0; i < plane.step_count(); ++i) {
      const Step& step = plane.steps[i];
      const bool reads_tensor =
          step.query.view != kNoView || step.key.view != kNoView || step.data != kNoView;
      if (step.relation != Relation::kMerge && (reads_tensor || !is_known)) {
        test(plane, step, tests_[i]);
      }
    }
    Words stack[kMaxDepth];
    return evaluate(plane, stack, [&](int i) { return Words{tests_[i], joined_[i], rows_}; }).words;
  }

 private:
  static constexpr int kFewestPlanes = 8, kMostSteps = 16, kWordsAtOnce = 4;
  typedef uint64_t Vector
      __attribute__((vector_size(kWordsAtOnce * sizeof(uint64_t)), may_alias, aligned(8)));

  // A word for each row. A join goes to its second operand's `spare`, so that tests can be reused.
  struct Words {
    uint64_t *words, *spare;
    int rows;

    template <bool kIsAnd>
    Words joined(Words other) const {
      for (int row = 0; row < rows; row += kWordsAtOnce) {
        const Vector a = *reinterpret_cast<Vector*>(words + row),
                     b = *reinterpret_cast<Vector*>(other.words + row);
        *reinterpret_cast<Vector*>(other.spare + row) = kIsAnd ? a & b : a | b;
      }
      return {other.spare, other.spare, rows};
    }
    Words operator&(Words other) const { return joined<true>(other); }
    Words operator|(Words other) const { return joined<false>(other); }
  };

  // What a source gives for each token of an axis. It returns a bit for each that has a value.
  static uint64_t read_values(const Plane& plane, const Source& source, const Axis& axis,
                              int64_t* values) {
    const int count = int(axis.length);
    if (source.reads == Reads::kAtPosition && !axis.listed()) {
      const View view = plane.views[source.view];
      const int64_t first = axis.token(plane.sample, 0).position;
      if (view.holds(first) && view.holds(first + count - 1)) {
        const char* start = view.start(plane.sample, plane.head) + first * view.token_stride;
        with_width(view.width, [&](auto type) {
          View fixed = view;  // so that the loop is compiled for one width
          fixed.width = sizeof(type);
          for (int i = 0; i < count; ++i)
            values[i] = value_at(fixed, start + i * view.token_stride);
        });
        return bits_below<uint64_t>(count);
      }
    }
    uint64_t present = 0;
    for (int i = 0; i < count; ++i) {
      const Value own = value_of(plane, source, axis.token(plane.sample, i));
      values[i] = own.value;
      present |= uint64_t(own.present) << i;
    }
    return present;
  }

  void test(const Plane& plane, const Step& step, uint64_t* words) const {
    const int rows = rows_, columns = columns_;
    const uint64_t flip = step.negate ? UINT64_MAX : 0;
    const auto fill = [&](uint64_t word) {
      for (int row = 0; row < rows; row += kWordsAtOnce)
        *reinterpret_cast<Vector*>(words + row) = Vector{} + word;
    };
    if (step.relation == Relation::kKeyFlag && counts_places(step, geometry_.columns)) {
      return read_flags(flags_of(plane.views[step.key.view], plane.sample, plane.head),
                        place_of(step, geometry_.columns.token(plane.sample, 0)), columns,
                        [&](int64_t, uint64_t bits) { fill(bits ^ flip); });
    }
    int64_t keys[kWordKeys], of_queries[kWordKeys];
    uint64_t has_key = read_values(plane, step.key, geometry_.columns, keys);
    for (int i = 0; i < columns && !keeps_key_value(step.relation); ++i) {
      const Interval side = key_interval(plane, step, keys[i]);
      keys[i] = side.low;
      has_key &= ~(uint64_t(side.empty()) << i);
    }
    const auto keys_within = [&](Interval side) {
      uint64_t bits = 0;
      for (uint64_t i = 0; i < uint64_t(columns); ++i) {
        bits |= uint64_t((side.low <= keys[i]) & (keys[i] <= side.high)) << i;
      }
      return bits & has_key;
    };
    if (step.ignores_query) return fill(keys_within(query_interval(plane, step, 0)) ^ flip);
    const bool is_shared = is_square_ && keeps_key_value(step.relation) &&
                           step.query.view == step.key.view && step.query.reads == step.key.reads;
    const uint64_t has_query =
        is_shared ? has_key : read_values(plane, step.query, geometry_.rows, of_queries);
    const int64_t* queries = is_shared ? keys : of_queries;
    const bool keys_count_up = counts_values(step, geometry_.columns);
    for (int row = 0; row < rows; ++row) {
      const Interval side =
          has_query >> row & 1 ? query_interval(plane, step, queries[row]) : nothing();
      words[row] = flip ^ (keys_count_up ? bits_of<uint64_t>(overlap(side, keys[0], columns))
                                         : keys_within(side));
    }
  }

  const Geometry geometry_;
  const int rows_, columns_;
  const bool is_counted_, is_square_;  // in a square, row i is the same token as column i
  const Formula* formula_ = nullptr;  // of the last plane, whose tests of positions may serve again
  alignas(64) uint64_t tests_[kMostSteps][kWordKeys] = {}, joined_[kMostSteps][kWordKeys];
};

}  // namespace pymask::cpu
