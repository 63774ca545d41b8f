// The names of the enums that cross from Python, or null for a number that is no member.
#pragma once

#include "core/bounds.h"

namespace pymask {

inline const char* name_of(Relation relation) {
  switch (relation) {
      // clang-format off
    case Relation::kMerge: return "MERGE";
    case Relation::kAlways: return "ALWAYS";
    case Relation::kBand: return "BAND";
    case Relation::kSinks: return "SINKS";
    case Relation::kSameChunk: return "SAME_CHUNK";
    case Relation::kUpToChunk: return "UP_TO_CHUNK";
    case Relation::kSameResidue: return "SAME_RESIDUE";
    case Relation::kSameGroup: return "SAME_GROUP";
    case Relation::kKeyWithin: return "KEY_WITHIN";
    case Relation::kKeyBelow: return "KEY_BELOW";
    case Relation::kKeyFlag: return "KEY_FLAG";
    case Relation::kQueryFlag: return "QUERY_FLAG";
    case Relation::kSameSegment: return "SAME_SEGMENT";
    case Relation::kAncestor: return "ANCESTOR";
    case Relation::kRanges: return "RANGES";
    case Relation::kSelection: return "SELECTION";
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
    case kPartial: return "PARTIAL";
      // clang-format on
  }
  return nullptr;
}

}  // namespace pymask
