// Surveys which keys each line of rows sees, for planning attention. Plans are made on the host, so
// this has no CUDA twin.
#pragma once

#include "core/program.h"

namespace pymask::cpu {

// A line's record starts with these fields. pymask/_attention/kv_ranges.py says what each means.
enum SpanField { kCells, kCoreBegin, kCoreEnd, kIsTriangle, kSpanCount, kSpanFields };

// Writes contiguous [planes, lines, kSpanFields + 2 * slots] records.
struct SpanJob {
  int64_t* records;
  int64_t line_rows, lines, slots, narrowest_gap;
};

void key_spans(const Program& program, const SpanJob& job);

}  // namespace pymask::cpu
