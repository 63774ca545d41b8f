#include "core/run_recorder.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace pymask::cpu {
namespace {

struct RunSink {
  void fill(Span cells, bool seen) {
    if (seen && cells.begin < cells.end) recorder.add(cells);
  }
  void expand(Span cells, uint64_t bits) { recorder.add_bits(cells.begin, bits); }
  void finish() const { recorder.finish(columns); }

  RunRecorder recorder;
  int64_t columns;
};

}  // namespace

void row_runs(const Program& program, const RunJob& job) {
  const int64_t rows = program.rows.length, columns = program.columns.length;
  const int64_t row_cost = kWordKeys + columns / kWordKeys;
  for_each_piece(program.planes(), rows, row_cost, [&](int64_t flat, Span piece) {
    produce_rows(program, program.plane(flat), piece,
                 [&](int64_t row) { return RunSink{{job, flat * rows + row}, columns}; });
  });
}

}  // namespace pymask::cpu
