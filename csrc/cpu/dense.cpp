#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/row_writer.h"
#include "cpu/rows.h"
#include "cpu/small_planes.h"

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

template <class Cell>
void write_small_planes(const Program& program, const DenseJob& given) {
  const int64_t plane_bytes =
      program.rows.length * greater<int64_t>(program.columns.length * sizeof(Cell), 64);
  for_each_piece(1, program.planes(), plane_bytes, [&](int64_t, Span piece) {
    const DenseJob job = given;  // a copy, which no store can be taken to change
    const int64_t rows = program.rows.length, columns = program.columns.length;
    const uint64_t all = bits_below<uint64_t>(columns), if_empty = job.unmask_empty_rows ? all : 0;
    SmallPlanes planes(program);
    for (int64_t flat = piece.begin; flat < piece.end; ++flat) {
      if (flat % 4096 == 4095) loops::poll();
      const Plane plane = program.plane(flat);
      const uint64_t* words = planes.rows_of(plane);
      RowWriter<Cell>(job, plane, 0)
          .expand_rows({0, columns}, rows, job.row_stride,
                       [=](int64_t row) { return words[row] & all ? words[row] : if_empty; });
    }
  });
}

}  // namespace

void dense(const Program& program, const DenseJob& job) {
  const int64_t columns = program.columns.length;
  with_width(job.width, [&](auto cell) {
    if (SmallPlanes::suit(program)) return write_small_planes<decltype(cell)>(program, job);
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
