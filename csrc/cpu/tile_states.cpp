#include <algorithm>

#include "../kernels.h"
#include "parallel.h"
#include "sample_index.h"

namespace pymask::cpu {
namespace {

// Adds what the selected rows hold to one line of states.
void add_rows(const SampleIndex& index, int64_t rows, uint8_t* line) {
  const auto tiles_of = [&](Span words) {
    return Span{index.tile_of(words.begin), index.tile_of(words.end - 1) + 1};
  };
  const auto known_mixed = [&](Span words) {
    const Span tiles = tiles_of(words);
    return line[tiles.begin] == kMixed &&
           std::all_of(line + tiles.begin, line + tiles.end, [](uint8_t s) { return s == kMixed; });
  };
  index.scan(known_mixed, [&](Span words, TileState state) {
    const Span tiles = tiles_of(words);
    if (state != kMixed) {
      std::for_each(line + tiles.begin, line + tiles.end, [=](uint8_t& s) { s |= state; });
      return;
    }
    const Span columns = index.columns_of(words.begin);
    const uint64_t keys = bits_below<uint64_t>(columns.end - columns.begin);
    for (int64_t row = 0; row < rows && line[tiles.begin] != kMixed; ++row) {
      const uint64_t seen = index.bits(row, words.begin) & keys;
      line[tiles.begin] |= (seen != 0 ? kFull : 0) | (seen != keys ? kEmpty : 0);
    }
  });
}

}  // namespace

void tile_states(const Program& program, const TileJob& job) {
  prefer_huge_pages(job.states, program.samples * job.row_tiles * job.column_tiles);
  const int64_t line_cost = job.column_tiles + job.tile_rows * int64_t(sizeof(Interval));
  for_each_piece(program.samples, job.row_tiles, line_cost, [&](int64_t sample, Span row_tiles) {
    SampleIndex index(program, sample, job.tile_columns);
    for (int64_t tile = row_tiles.begin; tile < row_tiles.end; ++tile) {
      uint8_t* line = job.states + (sample * job.row_tiles + tile) * job.column_tiles;
      std::memset(line, 0, job.column_tiles);
      const int64_t end = lesser((tile + 1) * job.tile_rows, program.rows.length);
      for (int64_t first = tile * job.tile_rows; first < end; first += kGroupRows) {
        const int64_t rows = lesser(kGroupRows, end - first);
        index.select({first, first + rows});
        add_rows(index, rows, line);
      }
    }
  });
}

}  // namespace pymask::cpu
