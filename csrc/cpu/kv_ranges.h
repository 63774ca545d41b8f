// Finds which keys each block of queries sees, for planning attention. Plans are made on the host,
// so this has no CUDA twin.
#pragma once

#include "core/program.h"

namespace pymask::cpu {

// A block's record starts with these fields. pymask/_attention/kv_ranges.py says what each means.
enum RangeField {
  kCells,
  kCommonBegin,
  kCommonEnd,
  kIsCausal,
  kRangeCount,
  kKeyCount,
  kRangeFields
};

// Writes contiguous [planes, q_blocks, kRangeFields + 2 * slots] records.
struct RangeJob {
  int64_t* records;
  int64_t q_block_size, q_blocks, slots, min_gap;
};

void kv_ranges(const Program& program, const RangeJob& job);

}  // namespace pymask::cpu
