// pymask._C: validates each op's arguments, and turns them into a job.
#include <pybind11/stl.h>

#include <algorithm>

#include "cpu/kv_ranges.h"
#include "cpu/row_clusters.h"
#include "python/decode.h"
#include "python/dispatch.h"
#include "python/enums.h"
#include "runtime/loops.h"

namespace py = pybind11;

namespace pymask {
namespace {

using Numbers = std::vector<int64_t>;

// Checks an output that pymask's own Python allocated.
template <class Element>
Element* table(const Tensor& out, Dtype dtype, std::initializer_list<int64_t> shape) {
  out.require_dtype(dtype);
  out.require_contiguous(shape);
  out.require_aligned();
  return reinterpret_cast<Element*>(out.data);
}

void require_apart(std::initializer_list<const Tensor*> tensors) {
  for (auto one = tensors.begin(); one != tensors.end(); ++one) {
    for (auto other = tensors.begin(); other != one; ++other) (*one)->require_beside(**other);
  }
}

// For a contiguous tensor that nothing has been written to.
void prepare_new(const Tensor& out) {
  int64_t bytes = out.width;
  for (int i = 0; i < out.rank; ++i) bytes *= out.sizes[i];
  if (out.device == kCpu) cpu::prefer_huge_pages(out.data, bytes);
}

void dense(py::handle output, py::list tensors, Numbers code, Numbers geometry,
           py::handle row_places, py::handle column_places, uint64_t hidden, bool unmask,
           bool is_new) {
  const Tensor out(output, "out");
  const bool additive = out.encoding == Encoding::kFloating;
  if (!additive) out.require_dtype(Dtype::kBool);
  if (out.rank != 4) refuse("out", "must be [B, H, Q, K]");
  const DecodedProgram program(
      {std::move(tensors), std::move(code), std::move(geometry), row_places, column_places}, {&out},
      out.sizes[2], out.sizes[3]);
  if (out.empty()) return;
  out.require_separate_rows();
  if (is_new) prepare_new(out);
  const DenseJob job{out.data,  out.strides[0],        out.strides[1], out.strides[2],
                     !additive, additive ? hidden : 0, out.width,      unmask};
  run(
      out, [&] { cpu::dense(program, job); },
      [&](const auto& queue) { cuda::dense(program, job, queue); });
}

void tile_states(py::handle output, py::list tensors, Numbers code, Numbers geometry,
                 py::handle row_places, py::handle column_places, int64_t rows, int64_t columns,
                 int64_t tile_rows, int64_t tile_columns) {
  const Tensor out(output, "out");
  if (out.rank != 4) refuse("out", "must be [B, H, row tiles, column tiles]");
  if (lesser(tile_rows, tile_columns) < 1 || greater(tile_rows, tile_columns) > kMaxLength) {
    refuse("a tile size", "must be from 1 to 2**31 - 1");
  }
  const DecodedProgram program({tensors, code, geometry, row_places, column_places}, {&out}, rows,
                               columns);
  const int64_t row_tiles = ceil_div(rows, tile_rows),
                column_tiles = ceil_div(columns, tile_columns);
  const TileJob job{
      table<uint8_t>(out, Dtype::kUInt8, {program.samples, program.heads, row_tiles, column_tiles}),
      tile_rows, tile_columns, row_tiles, column_tiles};
  if (out.empty()) return;
  prepare_new(out);
  run(
      out, [&] { cpu::tile_states(program, job); },
      [&](const auto& queue) { cuda::tile_states(program, job, queue); });
}

void row_runs(py::handle key_counts, py::handle run_counts, py::handle run_starts,
              py::handle run_ends, py::list tensors, Numbers code, Numbers geometry,
              py::handle row_places, py::handle column_places, int64_t columns) {
  const Tensor keys(key_counts, "keys"), runs(run_counts, "runs");
  const Tensor starts(run_starts, "starts"), ends(run_ends, "ends");
  if (starts.rank != 4) refuse("starts", "must be [B, H, Q, R]");
  if (columns < 1) refuse("kv_len", "must be at least 1");
  const auto [samples, heads, rows, slots] = starts.sizes;
  const RunJob job{table<int64_t>(keys, Dtype::kInt64, {samples, heads, rows}),
                   table<int32_t>(runs, Dtype::kInt32, {samples, heads, rows}),
                   table<int32_t>(starts, Dtype::kInt32, {samples, heads, rows, slots}),
                   table<int32_t>(ends, Dtype::kInt32, {samples, heads, rows, slots}), slots};
  require_apart({&keys, &runs, &starts, &ends});
  const DecodedProgram program({tensors, code, geometry, row_places, column_places},
                               {&keys, &runs, &starts, &ends}, rows, columns);
  if (keys.empty()) return;
  run(
      keys, [&] { cpu::row_runs(program, job); },
      [&](const auto& queue) { cuda::row_runs(program, job, queue); });
}

void kv_ranges(py::handle output, py::list tensors, Numbers code, Numbers geometry,
               py::handle row_places, py::handle column_places, int64_t rows, int64_t columns,
               int64_t q_block_size, int64_t min_gap) {
  const Tensor out(output, "out");
  if (out.device != kCpu || out.rank != 4) refuse("out", "must be [B, H, q_blocks, N], on the CPU");
  if (columns < 1) refuse("kv_len", "must be at least 1");
  if (q_block_size < 1 || q_block_size > kMaxLength)
    refuse("q_block_size", "must be from 1 to 2**31 - 1");
  if (min_gap < 1) refuse("min_gap", "must be at least 1");
  const DecodedProgram program({tensors, code, geometry, row_places, column_places}, {&out}, rows,
                               columns);
  const int64_t q_blocks = ceil_div(rows, q_block_size);
  const int64_t slots = greater<int64_t>(1, (out.sizes[3] - cpu::kRangeFields) / 2);
  const cpu::RangeJob job{
      table<int64_t>(out, Dtype::kInt64,
                     {program.samples, program.heads, q_blocks, cpu::kRangeFields + 2 * slots}),
      q_block_size, q_blocks, slots, min_gap};
  if (out.empty()) return;
  const py::gil_scoped_release unlocked;
  cpu::kv_ranges(program, job);
}

void row_clusters(py::handle output, py::list tensors, Numbers code, Numbers geometry,
                  py::handle row_places, py::handle column_places, int64_t rows, int64_t columns,
                  Numbers limits) {
  const Tensor out(output, "out");
  if (out.device != kCpu || out.rank != 3 || out.sizes[2] < cpu::kClusterFields) {
    refuse("out", "must be [B, H, N], on the CPU");
  }
  if (columns < 1) refuse("kv_len", "must be at least 1");
  const auto is_wild = [](int64_t limit) { return limit < 0 || limit > kMaxLength; };
  if (limits.size() != 6 || std::any_of(limits.begin(), limits.end(), is_wild)) {
    refuse("limits", "must be six numbers from 0 to 2**31 - 1");
  }
  const DecodedProgram program({tensors, code, geometry, row_places, column_places}, {&out}, rows,
                               columns);
  int64_t* records =
      table<int64_t>(out, Dtype::kInt64, {program.samples, program.heads, out.sizes[2]});
  const cpu::ClusterJob job{records,   out.sizes[2], limits[0], limits[1],
                            limits[2], limits[3],    limits[4], limits[5]};
  if (out.empty()) return;
  const py::gil_scoped_release unlocked;
  cpu::row_clusters(program, job);
}

void block_lists(py::handle first, py::handle second, py::handle third, py::handle fourth,
                 py::handle input, bool last_line_is_ragged, bool last_tile_is_ragged) {
  const Tensor partial_counts(first, "partial_counts"), partial_indices(second, "partial_indices");
  const Tensor full_counts(third, "full_counts"), full_indices(fourth, "full_indices");
  const Tensor states(input, "states");
  states.require_dtype(Dtype::kUInt8);
  if (states.rank != 3) refuse("states", "must be [planes, lines, tiles]");
  const int64_t planes = states.sizes[0], lines = states.sizes[1], length = states.sizes[2];
  const ListJob job{reinterpret_cast<const uint8_t*>(states.data),
                    planes,
                    lines,
                    length,
                    states.strides[0],
                    states.strides[1],
                    states.strides[2],
                    last_line_is_ragged,
                    last_tile_is_ragged,
                    table<int32_t>(partial_counts, Dtype::kInt32, {planes, lines}),
                    table<int32_t>(partial_indices, Dtype::kInt32, {planes, lines, length}),
                    table<int32_t>(full_counts, Dtype::kInt32, {planes, lines}),
                    table<int32_t>(full_indices, Dtype::kInt32, {planes, lines, length})};
  require_apart({&states, &partial_counts, &partial_indices, &full_counts, &full_indices});
  if (partial_counts.empty()) return;
  prepare_new(partial_indices);
  prepare_new(full_indices);
  run(
      states, [&] { cpu::block_lists(job); },
      [&](const auto& queue) { cuda::block_lists(job, queue); });
}

void tree_ranks(py::handle output, py::handle input) {
  const Tensor out(output, "out"), parents(input, "parents");
  if (parents.encoding == Encoding::kFloating) throw py::type_error("parents must be integers");
  const View view = parents.per_token(parents.samples());
  const int64_t samples = parents.samples().end;
  const TreeJob job{view, samples,
                    table<int64_t>(out, Dtype::kInt64, {samples, 1, view.length, kTreeItems})};
  out.require_beside(parents);
  if (out.empty()) return;
  run(out, [&] { cpu::tree_ranks(job); }, [&](const auto& queue) { cuda::tree_ranks(job, queue); });
}

StartJob start_job(const Tensor& out, const Tensor& values) {
  if (values.encoding == Encoding::kFloating) throw py::type_error("values must be integers");
  if (values.rank != 2) refuse("values", "must be [B, N]");
  out.require_beside(values);
  return {values.per_token(values.samples()), values.sizes[0],
          table<int32_t>(out, Dtype::kInt32, {values.sizes[0], values.sizes[1]})};
}

void first_indices(py::handle output, py::handle input) {
  const Tensor out(output, "out");
  const StartJob job = start_job(out, {input, "values"});
  if (out.empty()) return;
  run(
      out, [&] { cpu::first_indices(job); },
      [&](const auto& queue) { cuda::first_indices(job, queue); });
}

void run_starts(py::handle output, py::handle input) {
  const Tensor out(output, "out");
  const StartJob job = start_job(out, {input, "values"});
  if (out.empty()) return;
  run(out, [&] { cpu::run_starts(job); }, [&](const auto& queue) { cuda::run_starts(job, queue); });
}

bool only_zeros_and_ones(py::handle input) {
  const Tensor valid(input, "valid");
  if (valid.device != kCpu || valid.encoding == Encoding::kFloating) {
    refuse("valid", "must hold integers on the CPU");
  }
  return valid.empty() ||
         cpu::only_zeros_and_ones(valid.per_token(valid.samples()), valid.samples().end);
}

bool all_nonzero(py::handle input, int64_t begin, int64_t end) {
  const Tensor valid(input, "valid");
  if (valid.device != kCpu || valid.rank > 2) refuse("valid", "must be [N] or [B, N], on the CPU");
  const View view = valid.per_token(valid.samples());
  if (begin < 0 || begin > end || end > view.length) refuse("begin and end", "must lie in valid");
  return cpu::all_nonzero(view, valid.samples().end, {begin, end});
}

std::string cuda_problem([[maybe_unused]] int device) {
  if constexpr (kHasCuda) {
    return cuda::problem(device);
  } else {
    return "this build has no CUDA kernels. Reinstall with nvcc on PATH and PYMASK_BUILD_CUDA=1";
  }
}

template <class Enum>
py::dict members() {
  py::dict numbers;
  for (int number = 0; number <= UINT8_MAX; ++number) {
    if (const char* name = name_of(Enum(number))) numbers[name] = number;
  }
  return numbers;
}

void check_signals() {
  const py::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

}  // namespace
}  // namespace pymask

PYBIND11_MODULE(_C, module) {
  using namespace pymask;
  using namespace py::literals;
  prepare_tensor_reading();
  torch_runtime::require_cpu_symbols();
  loops::set_interrupt_check(check_signals);
  module.attr("cuda_archs") = PYMASK_CUDA_ARCHS;
  module.attr("enums") = py::dict("Relation"_a = members<Relation>(), "Join"_a = members<Join>(),
                                  "Reads"_a = members<Reads>(), "Placing"_a = members<Placing>(),
                                  "TileState"_a = members<TileState>());
  module.def("dense", dense);
  module.def("tile_states", tile_states);
  module.def("row_runs", row_runs);
  module.def("kv_ranges", kv_ranges);
  module.def("row_clusters", row_clusters);
  module.def("block_lists", block_lists);
  module.def("tree_ranks", tree_ranks);
  module.def("first_indices", first_indices);
  module.def("run_starts", run_starts);
  module.def("only_zeros_and_ones", only_zeros_and_ones);
  module.def("all_nonzero", all_nonzero);
  module.def("cuda_problem", cuda_problem);
}
