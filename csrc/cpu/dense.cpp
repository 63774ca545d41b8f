#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/row_writer.h"
#include "cpu/rows.h"

namespace pymask::cpu {
namespace {

template <class Cell>
struct CellSink {
  void fill(Span cells, bool seen) {
    writer.fill(cells, seen);
    must_open &= !seen || cells.begin == cells.end;
  }
  void expand(Span cells, uint64_t bits) {
    writer.expand(cells, bits);
    must_open &= !bits;
  }
  void finish() const {
    if (must_open) writer.fill({0, columns}, true);
  }

  RowWriter<Cell> writer;
  int64_t columns;
  bool must_open;
};

}  // namespace

void dense(const Program& program, const DenseJob& job) {
  const int64_t columns = program.columns.length;
  with_width(job.width, [&](auto cell) {
    const auto write = [&](int64_t flat, Span rows) {
      const Plane plane = program.plane(flat);
      produce_rows(program, plane, rows, [&](int64_t row) {
        return CellSink<decltype(cell)>{{job, plane, row}, columns, job.unmask_empty_rows};
      });
    };
    for_each_piece(program.planes(), program.rows.length, columns * job.width, write);
  });
}

}  // namespace pymask::cpu
