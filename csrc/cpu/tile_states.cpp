#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/scanner.h"

namespace pymask::cpu {
namespace {

uint8_t state_of(uint64_t some, uint64_t every, uint64_t all) {
  return (some != 0 ? kFull : 0) | (every != all ? kEmpty : 0);
}

// Adds what the selected rows hold in one word to its tile's state.
void add_word(Scanner& scanner, int64_t rows, int64_t word, uint8_t& state) {
  const uint64_t all = all_of(scanner.columns_of(word));
  bool exact;
  const Shared shared = scanner.shared(word, exact);
  const uint8_t possible = state_of(shared.some, shared.every, all);
  state |= exact ? possible : state_of(shared.every, shared.some, all);
  for (int64_t row = 0; row < rows && possible & ~state; ++row) {
    const uint64_t seen = scanner.bits(row, word);
    state |= state_of(seen, seen, all);
  }
}

// Adds what the selected rows hold to one line of states.
void add_rows(Scanner& scanner, int64_t rows, uint32_t words_per_tile, uint8_t* line) {
  const auto tile_of = [&](int64_t word) { return line + uint32_t(word) / words_per_tile; };
  const auto known_mixed = [&](Span words) {
    return *tile_of(words.begin) == kPartial &&
           std::all_of(tile_of(words.begin), tile_of(words.end - 1) + 1,
                       [](uint8_t state) { return state == kPartial; });
  };
  scanner.scan(known_mixed, [&](Span words, TileState state) {
    if (state != kPartial) {
      std::for_each(tile_of(words.begin), tile_of(words.end - 1) + 1,
                    [=](uint8_t& known) { known |= state; });
      return;
    }
    for (int64_t word = words.begin; word < words.end; ++word) {
      uint8_t& known = *tile_of(word);
      if (known != kPartial) add_word(scanner, rows, word, known);
    }
  });
}

}  // namespace

void tile_states(const Program& program, const TileJob& job) {
  const int64_t line_cost = job.column_tiles + job.tile_rows * int64_t(sizeof(Interval));
  const uint32_t words_per_tile = ceil_div(job.tile_columns, kWordKeys);
  for_each_piece(program.planes(), job.row_tiles, line_cost, [&](int64_t flat, Span row_tiles) {
    Scanner scanner(program, program.plane(flat), job.tile_columns);
    for (int64_t turn = row_tiles.begin; turn < row_tiles.end; ++turn) {
      // Lines come from both ends in turn, so that threads share a triangle evenly.
      const int64_t tile = turn % 2 ? job.row_tiles - 1 - turn / 2 : turn / 2;
      uint8_t* line = job.states + (flat * job.row_tiles + tile) * job.column_tiles;
      std::memset(line, 0, job.column_tiles);
      const int64_t end = lesser((tile + 1) * job.tile_rows, program.rows.length);
      for (int64_t first = tile * job.tile_rows; first < end; first += kMostGroupRows) {
        const int64_t rows = lesser(kMostGroupRows, end - first);
        scanner.select({first, first + rows});
        add_rows(scanner, rows, words_per_tile, line);
      }
    }
  });
}

}  // namespace pymask::cpu
