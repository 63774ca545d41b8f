// Puts a tree's nodes in depth-first order, so that each node's descendants are one interval.
#pragma once

#include "core/jobs.h"
#include "core/relations.h"

namespace pymask {

PYMASK_SHARED void rank_tree(const TreeJob& job, int64_t sample) {
  const int64_t nodes = job.parents.length;
  const auto rank = [ranks = job.ranks + sample * nodes * kTreeItems](int64_t node,
                                                                      TreeItem item) -> int64_t& {
    return ranks[node * kTreeItems + item];
  };
  // Until the last pass, kLast is a subtree's size and kEntry counts from the parent's.
  for (int64_t node = 0; node < nodes; ++node) {
    const int64_t parent = load(job.parents, sample, 0, node);
    // An unchecked parent that is not an earlier node makes a root.
    rank(node, kParent) = 0 <= parent && parent < node ? parent : -1;
    rank(node, kLast) = 1;
  }
  int64_t forest_size = 0;
  for (int64_t node = nodes - 1; node >= 0; --node) {
    const int64_t parent = rank(node, kParent);
    rank(node, kEntry) = parent < 0 ? forest_size : rank(parent, kLast);
    if (parent < 0) {
      forest_size += rank(node, kLast);
    } else {
      rank(parent, kLast) += rank(node, kLast);
    }
  }
  for (int64_t node = 0; node < nodes; ++node) {
    const int64_t parent = rank(node, kParent);
    if (parent >= 0) rank(node, kEntry) += rank(parent, kEntry);
    rank(node, kLast) += rank(node, kEntry) - 1;
  }
}

}  // namespace pymask
