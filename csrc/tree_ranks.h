// Turns a tree into two orders, on the CPU and in CUDA.
#pragma once

#include "kernels.h"

namespace pymask {

// Ranks nodes by when a depth-first walk enters them, and by how late it leaves them. A node is
// an ancestor of another, or the same, exactly when it comes no later in both orders.
PYMASK_SHARED void rank_tree(const TreeJob& job, int64_t sample) {
  const int64_t nodes = job.parents.length;
  int64_t* entry = job.ranks + sample * 2 * nodes;
  int64_t* size = entry + nodes;
  // An unchecked parent that is not an earlier node makes a root.
  const auto parent_of = [&](int64_t node) {
    const int64_t parent = load(job.parents, sample, node);
    return parent < node ? parent : int64_t(-1);
  };
  for (int64_t node = 0; node < nodes; ++node) size[node] = 1;
  int64_t forest_size = 0;
  for (int64_t node = nodes - 1; node >= 0; --node) {
    const int64_t parent = parent_of(node);
    entry[node] = parent < 0 ? forest_size : size[parent];
    if (parent < 0) {
      forest_size += size[node];
    } else {
      size[parent] += size[node];
    }
  }
  for (int64_t node = 0; node < nodes; ++node) {
    const int64_t parent = parent_of(node);
    if (parent >= 0) entry[node] += entry[parent];
    size[node] = nodes - entry[node] - size[node];
  }
}

}  // namespace pymask
