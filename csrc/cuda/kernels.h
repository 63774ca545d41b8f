// The CUDA kernels. None of them waits for the device.
#pragma once

#include <functional>
#include <string>

#include "core/jobs.h"

namespace pymask::cuda {

// Where kernels go, and where they get memory that lasts until they have run.
struct Queue {
  void* stream;
  std::function<void*(int64_t bytes)> allocate;
};

void dense(const Program& program, const DenseJob& job, const Queue& queue);
void tile_states(const Program& program, const TileJob& job, const Queue& queue);
void row_runs(const Program& program, const RunJob& job, const Queue& queue);
void block_lists(const ListJob& job, const Queue& queue);
void tree_ranks(const TreeJob& job, const Queue& queue);
void first_indices(const StartJob& job, const Queue& queue);
void run_starts(const StartJob& job, const Queue& queue);
// Why the kernels cannot run on `device` and what to do about it, or "" if they can.
std::string problem(int device);

}  // namespace pymask::cuda
