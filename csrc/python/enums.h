// The names of the enums that cross from Python, or null for a number that is no member.
#pragma once

#include "core/bounds.h"

namespace pymask {

inline const char* name_of(Relation relation) {
  switch (relation) {
      // clang-format off
    case Relation::kMerge: return "MERGE";
    case Relation::kAlways: return "ALWAYS";
    case Relation::kWindow: return "WINDOW";
    case Relation::kSinks: return "SINKS";
    case Relation::kChunk: return "CHUNK";
    case Relation::kBlock: return "BLOCK";
    case Relation::kResidue: return "RESIDUE";
    case Relation::kGroup: return "GROUP";
    case Relation::kWithin: return "WITHIN";
    case Relation::kBelow: return "BELOW";
    case Relation::kKeyFlag: return "KEY_FLAG";
    case Relation::kQueryFlag: return "QUERY_FLAG";
    case Relation::kSegment: return "SEGMENT";
    case Relation::kAncestor: return "ANCESTOR";
    case Relation::kRanges: return "RANGES";
    case Relation::kSelected: return "SELECTED";
    case Relation::kTable: return "TABLE";
  }
  return nullptr;
}

inline const char* name_of(Join join) {
  switch (join) {
    case Join::kPush: return "PUSH";
    case Join::kAnd: return "AND";
    case Join::kOr: return "OR";
  }
  return nullptr;
}

inline const char* name_of(Reads reads) {
  switch (reads) {
    case Reads::kPosition: return "POSITION";
    case Reads::kIndex: return "INDEX";
    case Reads::kAtPosition: return "AT_POSITION";
    case Reads::kAtIndex: return "AT_INDEX";
  }
  return nullptr;
}

inline const char* name_of(Placing placing) {
  switch (placing) {
    case Placing::kCounted: return "COUNTED";
    case Placing::kShifted: return "SHIFTED";
    case Placing::kListed: return "LISTED";
  }
  return nullptr;
}

inline const char* name_of(TileState state) {
  switch (state) {
    case kFull: return "FULL";
    case kEmpty: return "EMPTY";
    case kMixed: return "MIXED";
      // clang-format on
  }
  return nullptr;
}

}  // namespace pymask
