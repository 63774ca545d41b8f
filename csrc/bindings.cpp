// pymask._C: validates each op's arguments, and turns them into a job.
#include <pybind11/stl.h>

#include "decode.h"
#include "dispatch.h"
#include "quick.h"

namespace py = pybind11;

namespace pymask {
namespace {

void require_separate_cells(const Tensor& out) {
  if (out.sizes[3] > 1 && out.strides[3] != out.width) refuse("out", "must have contiguous rows");
  const int inner = out.strides[0] < out.strides[2] ? 0 : 2;
  int64_t extent = out.sizes[3] * out.width;
  for (const int dim : {inner, 2 - inner}) {
    if (out.sizes[dim] > 1 && out.strides[dim] < extent) refuse("out", "must not overlap itself");
    extent += (out.sizes[dim] - 1) * out.strides[dim];
  }
}

void dense(py::handle output, const py::list& tensors, const std::vector<int64_t>& code,
           uint64_t hidden, bool unmask) {
  const Tensor out(output, "out");
  if (out.encoding != Encoding::kFloating) out.require_dtype(Dtype::kBool);
  if (out.rank != 4 || out.sizes[1] != 1) refuse("out", "must be [B, 1, Q, K]");
  const Program program = decode_program(code, tensors, out, out.sizes[2], out.sizes[3]);
  if (out.empty()) return;
  require_separate_cells(out);
  write_dense(program, out, out.device, hidden, unmask);
}

void tile_states(py::handle output, const py::list& tensors, const std::vector<int64_t>& code,
                 int64_t rows, int64_t columns, int64_t tile_rows, int64_t tile_columns) {
  const Tensor out(output, "out");
  out.require_dtype(Dtype::kUInt8);
  if (out.rank != 3) refuse("out", "must be [B, row tiles, column tiles]");
  if (lesser(tile_rows, tile_columns) < 1 || greater(tile_rows, tile_columns) > kMaxLength) {
    refuse("a tile size", "must be from 1 to 2**31 - 1");
  }
  const Program program = decode_program(code, tensors, out, rows, columns);
  const TileJob job{reinterpret_cast<uint8_t*>(out.data), tile_rows, tile_columns,
                    ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)};
  out.require_contiguous({program.samples, job.row_tiles, job.column_tiles});
  if (out.empty()) return;
  py::object scratch;  // from torch's allocator, which orders its reuse on the stream
  void* scratch_data = nullptr;
  if constexpr (kHasCuda) {
    if (out.device != kCpu) {
      scratch = output.attr("new_empty")(cuda::tile_scratch_bytes(program, job));
      scratch_data = reinterpret_cast<void*>(scratch.attr("data_ptr")().cast<uintptr_t>());
    }
  }
  run(
      out.device, [&] { cpu::tile_states(program, job); },
      [&](auto stream) { cuda::tile_states(program, job, scratch_data, stream); });
}

void block_lists(py::handle mixed_counts, py::handle mixed_indices, py::handle full_counts,
                 py::handle full_indices, py::handle input) {
  const Tensor states(input, "states");
  states.require_dtype(Dtype::kUInt8);
  if (states.rank != 3) refuse("states", "must be [B, lines, tiles]");
  const int64_t samples = states.sizes[0], lines = states.sizes[1], length = states.sizes[2];
  const Tensor outputs[] = {{mixed_counts, "mixed_counts"},
                            {mixed_indices, "mixed_indices"},
                            {full_counts, "full_counts"},
                            {full_indices, "full_indices"}};
  for (int i = 0; i < 4; ++i) {
    outputs[i].require_dtype(Dtype::kInt32);
    if (i % 2 == 0) outputs[i].require_contiguous({samples, 1, lines});
    if (i % 2 == 1) outputs[i].require_contiguous({samples, 1, lines, length});
    outputs[i].require_aligned();
    outputs[i].require_beside(states);
    for (int j = 0; j < i; ++j) outputs[i].require_beside(outputs[j]);
  }
  if (outputs[0].empty()) return;
  const auto table = [&](int i) { return reinterpret_cast<int32_t*>(outputs[i].data); };
  const ListJob job{reinterpret_cast<const uint8_t*>(states.data),
                    samples,
                    lines,
                    length,
                    states.strides[0],
                    states.strides[1],
                    states.strides[2],
                    table(0),
                    table(1),
                    table(2),
                    table(3)};
  run(
      states.device, [&] { cpu::block_lists(job); },
      [&](auto stream) { cuda::block_lists(job, stream); });
}

void tree_ranks(py::handle output, py::handle input) {
  const Tensor out(output, "out"), parents(input, "parents");
  out.require_dtype(Dtype::kInt64);
  if (parents.encoding == Encoding::kFloating) throw py::type_error("parents must be integers");
  const int64_t samples = parents.samples();
  const TreeJob job{parents.per_token(samples), samples, reinterpret_cast<int64_t*>(out.data)};
  out.require_contiguous({samples, 2, job.parents.length});
  out.require_aligned();
  out.require_beside(parents);
  if (out.empty()) return;
  run(
      out.device, [&] { cpu::tree_ranks(job); },
      [&](auto stream) { cuda::tree_ranks(job, stream); });
}

bool only_zeros_and_ones(py::handle input) {
  const Tensor valid(input, "valid");
  if (valid.device != kCpu || valid.encoding == Encoding::kFloating) {
    refuse("valid", "must hold integers on the CPU");
  }
  return valid.empty() ||
         cpu::only_zeros_and_ones(valid.per_token(valid.samples()), valid.samples());
}

bool all_nonzero(py::handle input, int64_t begin, int64_t end) {
  const Tensor valid(input, "valid");
  if (valid.device != kCpu) refuse("valid", "must be on the CPU");
  const View view = valid.per_token(valid.samples());
  if (begin < 0 || begin > end || end > view.length) refuse("begin and end", "must lie in valid");
  return cpu::all_nonzero(view, valid.samples(), {begin, end});
}

std::string cuda_problem([[maybe_unused]] int device) {
  if constexpr (kHasCuda) {
    return cuda::problem(device);
  } else {
    return "this build has no CUDA kernels. Reinstall with nvcc on PATH and PYMASK_BUILD_CUDA=1";
  }
}

}  // namespace
}  // namespace pymask

PYBIND11_MODULE(_C, module) {
  using namespace pymask;
  prepare_tensor_reading();
  prepare_quick_path();
  torch_runtime::require_cpu_symbols();
  module.attr("cuda_archs") = PYMASK_CUDA_ARCHS;
  module.def("dense", dense);
  module.def("padded_window", padded_window);
  module.def("tile_states", tile_states);
  module.def("block_lists", block_lists);
  module.def("tree_ranks", tree_ranks);
  module.def("only_zeros_and_ones", only_zeros_and_ones);
  module.def("all_nonzero", all_nonzero);
  module.def("cuda_problem", cuda_problem);
}
