#include "core/tree_ranks.h"

#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace pymask::cpu {

void tree_ranks(const TreeJob& job) {
  const int64_t bytes = int64_t(job.parents.length) * kTreeItems * sizeof(int64_t);
  for_each_piece(job.samples, 1, bytes, [&](int64_t sample, Span) { rank_tree(job, sample); });
}

}  // namespace pymask::cpu
