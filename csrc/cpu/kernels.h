// The CPU kernels.
#pragma once

#include "core/jobs.h"

namespace pymask::cpu {

void dense(const Program& program, const DenseJob& job);
void tile_states(const Program& program, const TileJob& job);
void row_runs(const Program& program, const RunJob& job);
void block_lists(const ListJob& job);
void tree_ranks(const TreeJob& job);
void first_indices(const StartJob& job);
void run_starts(const StartJob& job);
bool only_zeros_and_ones(const View& integers, int64_t samples);
bool all_nonzero(const View& view, int64_t samples, Span tokens);

// For a new output that is about to be written whole. Its page faults cost more than the writes.
void prefer_huge_pages(void* start, int64_t bytes);

}  // namespace pymask::cpu
