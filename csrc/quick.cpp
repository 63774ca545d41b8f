#include "quick.h"

#include <cstdlib>
#include <optional>
#include <string_view>

#include "dispatch.h"

namespace py = pybind11;

namespace pymask {
namespace {

// On a larger mask the general path's cost no longer shows.
constexpr int64_t kMostCells = 1 << 24, kLargestOffset = int64_t(1) << 60;

// Never released, since the interpreter may be gone at exit.
py::handle torch_empty, device_name, keywords;

// Negative for anything but a plain int from 0 to `most`.
int64_t natural(py::handle object, int64_t most) {
  int overflow;
  const int64_t value =
      PyLong_CheckExact(object.ptr()) ? PyLong_AsLongLongAndOverflow(object.ptr(), &overflow) : -1;
  return value <= most ? value : -1;
}

std::string_view setting(const char* variable) {
  const char* value = std::getenv(variable);
  return value ? value : "";
}

std::optional<Tensor> usual_padding(py::handle object) {
  try {
    const Tensor valid(object, "valid");
    if (valid.rank != 2 || valid.empty() || valid.encoding == Encoding::kFloating) return {};
    const bool unchecked =
        valid.dtype == Dtype::kBool || (valid.device != kCpu && setting("PYMASK_CHECK") != "1");
    const int64_t samples = valid.sizes[0];
    if (unchecked ||
        (valid.device == kCpu && cpu::only_zeros_and_ones(valid.per_token(samples), samples)))
      return valid;
  } catch (const std::exception&) {
    // A sparse or complex tensor, say. The general path has the message for it.
  }
  return {};
}

py::object new_mask(py::handle valid, int64_t samples, py::handle q_len, py::handle kv_len,
                    py::handle dtype) {
  const py::object batch = py::int_(samples), heads = py::int_(1), device = valid.attr(device_name);
  PyObject* const arguments[] = {batch.ptr(),  heads.ptr(), q_len.ptr(),
                                 kv_len.ptr(), dtype.ptr(), device.ptr()};
  PyObject* const mask = PyObject_Vectorcall(torch_empty.ptr(), arguments, 4, keywords.ptr());
  if (!mask) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(mask);
}

}  // namespace

void prepare_quick_path() {
  torch_empty = py::object(py::module_::import("torch").attr("empty")).release();
  device_name = PyUnicode_InternFromString("device");
  keywords = py::make_tuple(py::handle(PyUnicode_InternFromString("dtype")), device_name).release();
}

py::object padded_window(py::handle input, py::handle left, py::handle right, py::handle q_len,
                         py::handle kv_len, py::handle q_offset, py::handle kv_offset,
                         py::handle dtype, uint64_t hidden) {
  const std::string_view backend = setting("PYMASK_BACKEND");
  const int64_t rows = natural(q_len, kMostCells), columns = natural(kv_len, kMostCells);
  const int64_t first_key = natural(kv_offset, kLargestOffset);
  if (!(backend.empty() || backend == "auto" || backend == "native") || rows < 1 || columns < 1 ||
      first_key < 0) {
    return py::none();
  }
  const int64_t first_query =
      q_offset.is_none() ? first_key + columns - rows : natural(q_offset, kLargestOffset);
  const std::optional<Tensor> valid = usual_padding(input);
  if (first_query < 0 || !valid || valid->sizes[0] > kMostCells / (rows * columns) ||
      valid->sizes[1] < lesser(first_key + columns, first_query + rows)) {
    return py::none();
  }

  const auto bound = [](py::handle given) { return given.is_none() ? -1 : given.cast<int64_t>(); };
  Program program{};
  program.samples = valid->sizes[0];
  program.rows = {rows, first_query, View{}, false, false};
  program.columns = {columns, first_key, View{}, false, false};
  program.step_count = 2;
  program.stack_depth = 1;
  program.steps[0] = {
      bound(left), bound(right), Relation::kWindow, Join::kPush, Coordinate::kPosition, false, -1,
      -1};
  program.steps[1] = {0, 0, Relation::kValid, Join::kAnd, Coordinate::kPosition, false, -1, 0};
  program.views[0] = valid->per_token(program.samples);

  py::object mask = new_mask(input, program.samples, q_len, kv_len, dtype);
  write_dense(program, Tensor(mask, "out"), valid->device, hidden, false);
  return mask;
}

}  // namespace pymask
