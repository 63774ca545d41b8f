#include <algorithm>
#include <numeric>
#include <vector>

#include "core/bounds.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace pymask::cpu {
namespace {

// Lines are copied out this many at a time, so that a transposed input is read in cache lines.
constexpr int64_t kLinesAtOnce = 64;

int32_t list_line(const uint8_t* states, int32_t length, TileState wanted, int32_t* indices) {
  constexpr int32_t kChunk = 64;
  const auto count = [&](int32_t begin, int32_t end) {
    int32_t found = 0;
    for (int32_t tile = begin; tile < end; ++tile) found += states[tile] == wanted;
    return found;
  };
  const int32_t total = count(0, length);
  int32_t *used = indices, *unused = indices + total;
  for (int32_t begin = 0, end; begin < length; begin = end) {
    end = begin + lesser(kChunk, length - begin);
    const int32_t found = count(begin, end);
    if (found == 0 || found == end - begin) {
      int32_t*& next = found ? used : unused;
      std::iota(next, next + (end - begin), begin);
      next += end - begin;
    } else {
      for (int32_t tile = begin; tile < end; ++tile) {
        const bool chosen = states[tile] == wanted;  // without a branch, since it may be random
        *(chosen ? used : unused) = tile;
        used += chosen;
        unused += !chosen;
      }
    }
  }
  return total;
}

}  // namespace

void block_lists(const ListJob& job) {
  const int64_t length = job.length, line_bytes = length * int64_t(sizeof(int32_t));
  // The extra cache line keeps power-of-two lengths from mapping every line to one cache set.
  const int64_t pitch = length + 64;
  for_each_piece(job.planes, job.lines, 2 * line_bytes, [&](int64_t plane, Span lines) {
    std::vector<uint8_t> copies(lesser(kLinesAtOnce, lines.end - lines.begin) * pitch);
    uint8_t* const copy = copies.data();
    const int64_t line_stride = job.line_stride, tile_stride = job.tile_stride;
    for (int64_t first = lines.begin; first < lines.end; first += kLinesAtOnce) {
      loops::poll();
      const int64_t count = lesser(kLinesAtOnce, lines.end - first);
      const int64_t flat_line = plane * job.lines + first;
      const uint8_t* source = job.line(flat_line);
      if (tile_stride == 1) {
        for (int64_t i = 0; i < count; ++i) {
          std::copy_n(source + i * line_stride, length, copy + i * pitch);
        }
      } else {
        for (int64_t tile = 0; tile < length; ++tile) {
          for (int64_t i = 0; i < count; ++i) {
            copy[i * pitch + tile] = source[i * line_stride + tile * tile_stride];
          }
        }
      }
      for (int64_t i = 0, line = flat_line; i < count; ++i, ++line) {
        uint8_t* const states = copy + i * pitch;
        const int64_t inner_tiles =
            first + i == job.lines - 1 ? 0 : greater<int64_t>(length - 1, 0);
        for (int64_t tile = inner_tiles; tile < length; ++tile) {
          states[tile] = job.padded(states[tile], first + i, tile);
        }
        job.partial_counts[line] =
            list_line(states, length, kPartial, job.partial_indices + line * length);
        job.full_counts[line] = list_line(states, length, kFull, job.full_indices + line * length);
      }
    }
  });
}

}  // namespace pymask::cpu
