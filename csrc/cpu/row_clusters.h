// Clusters rows that see nearly the same keys, and batches clusters of one shape, for planning
// attention. Plans are made on the host, so this has no CUDA twin.
#pragma once

#include "core/program.h"

namespace pymask::cpu {

// A plane's record starts with these, and goes on with its batches. A cost of -1 means that they
// did not fit. pymask/_attention/clusters.py gives the format.
enum ClusterField { kCost, kBatchCount, kClusterFields };
enum StrideField { kFirst, kAcross, kAlong, kStrideFields };
enum BatchField {
  kClusters,
  kRows,
  kKeys,
  kKeyBlock,
  kIsFull,
  kRowStrides,
  kKeyStrides = kRowStrides + kStrideFields,
  kBatchFields = kKeyStrides + kStrideFields
};

// Costs are in cells: rows by keys cost (rows + extra_rows) * keys + cluster_cost.
struct ClusterJob {
  int64_t* records;  // contiguous [planes, capacity]
  int64_t capacity;
  int64_t extra_rows, cluster_cost, call_cost;
  int64_t max_rows;               // in a cluster
  int64_t max_tokens, max_cells;  // in a batch of several
};

void row_clusters(const Program& program, const ClusterJob& job);

}  // namespace pymask::cpu
