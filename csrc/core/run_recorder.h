// Turns seen cells into counts and intervals, on the CPU and in CUDA.
#pragma once

#include "core/jobs.h"

namespace pymask {

// Gathers one row's runs from pieces that arrive from left to right.
class RunRecorder {
 public:
  PYMASK_SHARED RunRecorder(const RunJob& job, int64_t flat_row) : job_(job), row_(flat_row) {}

  PYMASK_SHARED void add(Span seen) {
    keys_ += int32_t(seen.end - seen.begin);
    const bool continues = seen.begin == end_;
    runs_ += !continues;
    end_ = int32_t(seen.end);
    if (runs_ > job_.slots) return;
    const int64_t slot = row_ * job_.slots + runs_ - 1;
    if (!continues) job_.starts[slot] = int32_t(seen.begin);
    job_.ends[slot] = end_;
  }

  // No bit of `seen` may lie past the row's last column.
  template <class Word>
  PYMASK_SHARED void add_bits(int64_t first_column, Word seen) {
    if (runs_ > job_.slots && seen) {  // only the totals are still wanted
      const Word starts = seen & ~(seen << 1 | Word(first_column == end_));
      keys_ += count_bits(seen);
      runs_ += count_bits(starts);
      end_ = int32_t(first_column + bit_length(seen));
      return;
    }
    while (seen) {
      const Word lowest = seen & (~seen + 1), rest = seen & (seen + lowest);
      const int64_t begin = first_column + count_bits(Word(lowest - 1));
      add({begin, begin + count_bits(Word(seen ^ rest))});
      seen = rest;
    }
  }

  PYMASK_SHARED void finish(int64_t columns) const {
    job_.keys[row_] = keys_;
    job_.runs[row_] = runs_;
    for (int64_t slot = row_ * job_.slots + runs_; slot < (row_ + 1) * job_.slots; ++slot) {
      job_.starts[slot] = job_.ends[slot] = int32_t(columns);
    }
  }

 private:
  const RunJob& job_;
  int64_t row_;
  int32_t keys_ = 0, runs_ = 0, end_ = -1;
};

}  // namespace pymask
