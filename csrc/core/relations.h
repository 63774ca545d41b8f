// What each relation means, on the CPU and in CUDA.
//
// A test gives every key and every query an interval, and holds where the two meet. Nearly always
// the key's is a single value. A scattered test gives a query several intervals, or a table's row.
#pragma once

#include "core/program.h"

namespace pymask {

// A token outside a tensor has no value, and fails the test.
struct Value {
  int64_t value;
  bool present;
};

PYMASK_SHARED Value value_of(const Plane& plane, const Source& source, Token token) {
  int64_t place = token.position;
  switch (source.reads) {
    case Reads::kPosition:
      return {token.position, true};
    case Reads::kIndex:
      return {token.index, true};
    case Reads::kAtPosition:
      break;
    case Reads::kAtIndex:
      place = token.index;
      break;
  }
  if (!plane.views[source.view].holds(place)) return {0, false};
  return {plane.at(source.view, place), true};
}

// The items of a tree's ranks. A node's descendants are those that enter from its entry to its
// last.
enum TreeItem { kEntry, kLast, kParent, kTreeItems };

PYMASK_SHARED int64_t tree_start(const Plane& plane, const Step& step) {
  return wrapping_add(step.size, step.extra == kNoView ? 0 : plane.at(step.extra, 0));
}

// The tokens that see the one at `position`, once a tree's nodes are put in depth-first order.
PYMASK_SHARED Interval descendants(const Plane& plane, const Step& step, int64_t position) {
  const int64_t start = tree_start(plane, step), nodes = plane.views[step.data].length;
  if (position < start) return {position, wrapping_add(start, nodes - 1)};
  const uint64_t node = distance(start, position);
  if (node >= uint64_t(nodes)) return nothing();
  return {wrapping_add(start, plane.at(step.data, node, kEntry)),
          wrapping_add(start, plane.at(step.data, node, kLast))};
}

// Whether key_side is the source's value as it is, so that counted keys need no reading.
PYMASK_SHARED bool keeps_key_value(Relation relation) {
  switch (relation) {
    case Relation::kSameResidue:
    case Relation::kKeyFlag:
    case Relation::kAncestor:
      return false;
    case Relation::kMerge:
    case Relation::kAlways:
    case Relation::kBand:
    case Relation::kSinks:
    case Relation::kSameChunk:
    case Relation::kUpToChunk:
    case Relation::kSameGroup:
    case Relation::kKeyWithin:
    case Relation::kKeyBelow:
    case Relation::kQueryFlag:
    case Relation::kSameSegment:
    case Relation::kRanges:
    case Relation::kSelection:
    case Relation::kTable:
      break;
  }
  return true;
}

// The interval of a key whose source gives `k`.
PYMASK_SHARED Interval key_interval(const Plane& plane, const Step& step, int64_t k) {
  if (step.relation == Relation::kSameResidue) return only(floor_mod(k, step.size));
  if (step.relation == Relation::kKeyFlag) return k != 0 ? only(0) : nothing();
  if (step.relation == Relation::kAncestor) return descendants(plane, step, k);
  return only(k);
}

PYMASK_SHARED Interval key_side(const Plane& plane, const Step& step, Token token) {
  const Value key = value_of(plane, step.key, token);
  return key.present ? key_interval(plane, step, key.value) : nothing();
}

PYMASK_SHARED Interval segment_of(const View& boundaries, int64_t sample, int64_t position) {
  int32_t passed = 0, end = boundaries.length;
  while (passed < end) {
    const int32_t middle = passed + (end - passed) / 2;
    if (load(boundaries, sample, 0, middle) <= position) {
      passed = middle + 1;
    } else {
      end = middle;
    }
  }
  if (passed == 0 || passed == boundaries.length) return nothing();
  return {load(boundaries, sample, 0, passed - 1),
          wrapping_add(load(boundaries, sample, 0, passed), -1)};
}

constexpr int64_t kNoEntry = -1;

// Which of `count` blocks of `block` values holds `value`.
PYMASK_SHARED int64_t block_of(int64_t value, int32_t block, int32_t count) {
  if (value < 0 || value >= int64_t(block) * count) return kNoEntry;
  return block == 1 ? value : value / block;
}

// The row of a step's data that a query reads.
PYMASK_SHARED int64_t entry_of(const Plane& plane, const Step& step, Token token) {
  const Value query = value_of(plane, step.query, token);
  if (!query.present) return kNoEntry;
  return block_of(query.value, step.query_block, plane.views[step.data].length);
}

// One of the intervals that an entry of kRanges or kSelected lists.
PYMASK_SHARED Interval listed_range(const Plane& plane, const Step& step, int64_t entry,
                                    int64_t item) {
  if (entry == kNoEntry) return nothing();
  const int64_t first = plane.at(step.data, entry, item);
  if (step.relation == Relation::kRanges) {
    const int64_t last = plane.at(step.extra, entry, item);
    return first <= last ? Interval{first, last} : nothing();
  }
  // `fixed` holds the blocks that start within int64.
  return step.fixed.contains(first) ? around(first * step.key_block, 0, step.key_block - 1)
                                    : nothing();
}

PYMASK_SHARED bool table_holds(const Plane& plane, const Step& step, int64_t entry, int64_t key) {
  const int64_t item = block_of(key, step.key_block, plane.views[step.data].items);
  return entry != kNoEntry && item != kNoEntry && plane.at(step.data, entry, item) != 0;
}

// The interval of a query whose source gives `q`. For a scattered test, it only encloses what the
// query sees.
PYMASK_SHARED Interval query_interval(const Plane& plane, const Step& step, int64_t q) {
  switch (step.relation) {
    case Relation::kMerge:
    case Relation::kAlways:
    case Relation::kKeyFlag:
    case Relation::kTable:
      break;
    case Relation::kBand:
      return around(q, step.left, step.right);
    case Relation::kSinks:
      return q >= 0 && step.size > 0 ? Interval{0, lesser(q, step.size - 1)} : nothing();
    case Relation::kSameChunk:
    case Relation::kUpToChunk:
    case Relation::kSameResidue: {
      const int64_t residue = floor_mod(q, step.size);
      if (step.relation == Relation::kSameResidue) return only(residue);
      return around(q, step.relation == Relation::kSameChunk ? uint64_t(residue) : UINT64_MAX,
                    uint64_t(step.size - 1 - residue));
    }
    case Relation::kSameGroup:
      return q >= 0 ? only(q) : nothing();
    case Relation::kKeyWithin:
      return step.fixed;
    case Relation::kKeyBelow: {
      const int64_t limit = plane.at(step.data, 0);
      return limit == INT64_MIN ? nothing() : Interval{INT64_MIN, limit - 1};
    }
    case Relation::kQueryFlag:
      return q != 0 ? everything() : nothing();
    case Relation::kSameSegment:
      return segment_of(plane.views[step.data], plane.sample, q);
    case Relation::kAncestor: {
      const Interval own = descendants(plane, step, q);
      return own.empty() ? nothing() : only(own.low);
    }
    case Relation::kRanges:
    case Relation::kSelection:
      if (step.scattered) break;
      return listed_range(plane, step, block_of(q, step.query_block, plane.views[step.data].length),
                          0);
  }
  return everything();
}

PYMASK_SHARED Interval query_side(const Plane& plane, const Step& step, Token token) {
  const Value query = value_of(plane, step.query, token);
  return query.present ? query_interval(plane, step, query.value) : nothing();
}

}  // namespace pymask
