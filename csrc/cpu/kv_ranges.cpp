#include "cpu/kv_ranges.h"

#include <algorithm>
#include <iterator>

#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace pymask::cpu {
namespace {

int64_t length_of(Span span) { return span.end - span.begin; }

// Gathers a block's record from its rows, which arrive from top to bottom and left to right.
class QBlockRecorder {
 public:
  QBlockRecorder(const RangeJob& job, int64_t columns) : job_(job), columns_(columns) { clear(); }

  // `count` cells are seen, and the first and last of `hull` are among them.
  void add(Span hull, int64_t count) {
    row_cells_ += count;
    append(row_, hull);
    if (count != length_of(hull)) return;
    run_ = {run_.end == hull.begin ? run_.begin : hull.begin, hull.end};
    const Span shared{greater(run_.begin, common_.begin), lesser(run_.end, common_.end)};
    if (length_of(shared) > length_of(next_common_)) next_common_ = shared;
  }

  void finish_row() {
    const bool is_solid = row_.size() == 1 && row_cells_ == length_of(row_[0]);
    if (cover_.empty()) {  // below empty rows, a triangle starts at its tip
      is_causal_ = row_cells_ <= 1 || (is_first_row_ && is_solid);
    } else {
      is_causal_ &=
          is_solid && row_[0].begin == cover_[0].begin && row_[0].end == cover_[0].end + 1;
    }
    is_first_row_ = false;
    both_.clear();
    std::merge(cover_.begin(), cover_.end(), row_.begin(), row_.end(), std::back_inserter(both_),
               [](Span one, Span other) { return one.begin < other.begin; });
    cover_.clear();
    for (const Span span : both_) append(cover_, span);
    cells_ += row_cells_;
    common_ = next_common_;
    cells_above_ = row_cells_;
    row_.clear();
    row_cells_ = 0;
    run_ = next_common_ = {0, 0};
  }

  // Adds the row above again, unless that is another block's. The ranges and common keys stay.
  bool repeat_row() {
    if (is_first_row_) return false;
    cells_ += cells_above_;
    is_causal_ &= cover_.empty();
    return true;
  }

  void finish_q_block(int64_t flat_q_block) {
    int64_t* record = job_.records + flat_q_block * (kRangeFields + 2 * job_.slots);
    const int64_t count = cover_.size();
    record[kCells] = cells_;
    record[kCommonBegin] = common_.begin;
    record[kCommonEnd] = common_.end;
    record[kIsCausal] = is_causal_ && count > 0;
    record[kRangeCount] = count;
    record[kKeyCount] = 0;
    for (const Span span : cover_) record[kKeyCount] += length_of(span);
    if (count > job_.slots) cover_[job_.slots - 1].end = cover_.back().end;
    for (int64_t slot = 0; slot < job_.slots; ++slot) {
      const Span span = slot < count ? cover_[slot] : Span{columns_, 0};
      record[kRangeFields + 2 * slot] = span.begin;
      record[kRangeFields + 2 * slot + 1] = span.end;
    }
    clear();
  }

 private:
  void append(std::vector<Span>& spans, Span span) const {
    if (spans.empty() || span.begin - spans.back().end >= job_.min_gap) {
      spans.push_back(span);
    } else {
      spans.back().end = greater(spans.back().end, span.end);
    }
  }

  void clear() {
    cover_.clear();
    cells_ = 0;
    common_ = {0, columns_};
    is_first_row_ = true;
  }

  const RangeJob& job_;
  const int64_t columns_;
  std::vector<Span> cover_, row_, both_;
  int64_t cells_, row_cells_ = 0, cells_above_ = 0;
  Span common_, next_common_{0, 0}, run_{0, 0};
  bool is_first_row_, is_causal_ = false;
};

struct RangeSink {
  void fill(Span cells, bool seen) {
    if (seen && cells.begin < cells.end) recorder.add(cells, length_of(cells));
  }
  void expand(Span cells, uint64_t bits) {
    if (!bits) return;
    recorder.add({cells.begin + __builtin_ctzll(bits), cells.begin + bit_length(bits)},
                 count_bits(bits));
  }
  void finish() {
    recorder.finish_row();
    if (ends_q_block) recorder.finish_q_block(flat_q_block);
  }
  bool repeat() {
    if (!recorder.repeat_row()) return false;
    if (ends_q_block) recorder.finish_q_block(flat_q_block);
    return true;
  }

  QBlockRecorder& recorder;
  int64_t flat_q_block;
  bool ends_q_block;
};

}  // namespace

void kv_ranges(const Program& program, const RangeJob& job) {
  const int64_t rows = program.rows.length, columns = program.columns.length;
  const int64_t q_block_cost = lesser(job.q_block_size, rows) * (kWordKeys + columns / kWordKeys);
  for_each_piece(program.planes(), job.q_blocks, q_block_cost, [&](int64_t flat, Span q_blocks) {
    QBlockRecorder recorder(job, columns);
    const Span piece{q_blocks.begin * job.q_block_size,
                     lesser(q_blocks.end * job.q_block_size, rows)};
    produce_rows(program, program.plane(flat), piece, [&](int64_t row) {
      const bool ends_q_block = (row + 1) % job.q_block_size == 0 || row + 1 == rows;
      return RangeSink{recorder, flat * job.q_blocks + row / job.q_block_size, ends_q_block};
    });
  });
}

}  // namespace pymask::cpu
