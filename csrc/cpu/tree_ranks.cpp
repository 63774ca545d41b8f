#include "../tree_ranks.h"

#include "parallel.h"

namespace pymask::cpu {

void tree_ranks(const TreeJob& job) {
  for_each_piece(job.samples, 1, job.parents.length * 2 * int64_t(sizeof(int64_t)),
                 [&](int64_t sample, Span) { rank_tree(job, sample); });
}

}  // namespace pymask::cpu
