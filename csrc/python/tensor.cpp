#include "python/tensor.h"

#include <algorithm>
#include <iterator>

namespace py = pybind11;

namespace pymask {
namespace {

struct DtypeInfo {
  const char* name;
  uint8_t width;
  Encoding encoding;
};

// In the order of Dtype.
constexpr DtypeInfo kDtypes[] = {
    {"int64", 8, Encoding::kSigned},     {"bool", 1, Encoding::kUnsigned},
    {"float32", 4, Encoding::kFloating}, {"bfloat16", 2, Encoding::kFloating},
    {"uint8", 1, Encoding::kUnsigned},   {"int32", 4, Encoding::kSigned},
    {"float16", 2, Encoding::kFloating}, {"float64", 8, Encoding::kFloating},
    {"int16", 2, Encoding::kSigned},     {"int8", 1, Encoding::kSigned},
    {"uint16", 2, Encoding::kUnsigned},  {"uint32", 4, Encoding::kUnsigned},
    {"uint64", 8, Encoding::kUnsigned}};

// Never released: they must outlive every call, and the interpreter may be gone at exit.
PyObject* torch_dtypes[std::size(kDtypes)];
struct {
  PyObject *dtype, *shape, *stride, *data_ptr, *is_cpu, *is_cuda, *get_device;
} names;

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object get(py::handle object, PyObject* name) {
  return checked(PyObject_GetAttr(object.ptr(), name));
}

py::object call(py::handle object, PyObject* name) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), name));
}

int64_t item(const py::tuple& integers, int index) {
  return py::handle(PyTuple_GetItem(integers.ptr(), index)).cast<int64_t>();
}

uintptr_t end_address(const Tensor& tensor) {
  uintptr_t end = reinterpret_cast<uintptr_t>(tensor.data) + tensor.width;
  for (int i = 0; i < tensor.rank; ++i) end += uintptr_t(tensor.sizes[i] - 1) * tensor.strides[i];
  return end;
}

// The stride of a dimension of samples or heads. It moves `start` to the first that is wanted.
int64_t select(const Tensor& tensor, int dim, Span wanted, const char*& start) {
  if (tensor.sizes[dim] == 1) return 0;
  if (tensor.sizes[dim] < wanted.end) {
    refuse(tensor.name, "must have 1 or at least " + std::to_string(wanted.end) +
                            (dim ? " heads" : " samples") + ", got " +
                            std::to_string(tensor.sizes[dim]));
  }
  start += wanted.begin * tensor.strides[dim];
  return tensor.strides[dim];
}

// The first `outer` dimensions are samples and heads. Then come tokens and items, if any.
View view_of(const Tensor& tensor, int outer, Span samples, Span heads) {
  View view{tensor.data, 0, 0, 0, 0, 1, 1, tensor.width, tensor.encoding};
  if (outer > 0) view.sample_stride = select(tensor, 0, samples, view.data);
  if (outer > 1) view.head_stride = select(tensor, 1, heads, view.data);
  if (tensor.rank > outer) {
    view.token_stride = tensor.strides[outer];
    view.length = int32_t(tensor.sizes[outer]);
  }
  if (tensor.rank > outer + 1) {
    view.item_stride = tensor.strides[outer + 1];
    view.items = int32_t(tensor.sizes[outer + 1]);
  }
  return view;
}

}  // namespace

void refuse(const char* name, const std::string& requirement) {
  throw py::value_error(name + (" " + requirement));
}

void prepare_tensor_reading() {
  const py::module_ torch = py::module_::import("torch");
  for (size_t i = 0; i < std::size(kDtypes); ++i) {
    torch_dtypes[i] = py::object(torch.attr(kDtypes[i].name)).release().ptr();
  }
  const auto intern = PyUnicode_InternFromString;
  names = {intern("dtype"),  intern("shape"),   intern("stride"),    intern("data_ptr"),
           intern("is_cpu"), intern("is_cuda"), intern("get_device")};
}

Tensor::Tensor(py::handle given, const char* argument) : object(given), name(argument) {
  const py::object type = get(object, names.dtype);
  const size_t index =
      std::find(std::begin(torch_dtypes), std::end(torch_dtypes), type.ptr()) - torch_dtypes;
  if (index == std::size(kDtypes)) {
    throw py::type_error(name + (" has the unsupported dtype " + std::string(py::str(type))));
  }
  dtype = Dtype(index);
  width = kDtypes[index].width;
  encoding = kDtypes[index].encoding;

  if (get(object, names.is_cpu).ptr() == Py_True) {
    device = kCpu;
  } else if (get(object, names.is_cuda).ptr() == Py_True) {
    device = call(object, names.get_device).cast<int>();
  } else {
    refuse(name, "must be on the CPU or a CUDA device");
  }

  const py::tuple shape = get(object, names.shape), steps = call(object, names.stride);
  if (shape.size() > 4) refuse(name, "must have at most 4 dimensions");
  rank = int(shape.size());
  for (int i = 0; i < rank; ++i) {
    sizes[i] = item(shape, i);
    if (sizes[i] > kMaxLength) refuse(name, "must have no size above 2**31 - 1");
  }
  // torch puts no bound on a stride that is never used.
  for (int i = 0; i < rank; ++i) {
    strides[i] = sizes[i] > 1 && !empty() ? item(steps, i) * width : 0;
  }

  data = reinterpret_cast<char*>(call(object, names.data_ptr).cast<uintptr_t>());
  if (!data && !empty()) refuse(name, "must have storage");
  if (device != kCpu) require_aligned();
}

void Tensor::require_aligned() const {
  if (reinterpret_cast<uintptr_t>(data) % width != 0) refuse(name, "must be aligned to its dtype");
}

bool Tensor::empty() const { return std::find(sizes, sizes + rank, 0) != sizes + rank; }

void Tensor::require_dtype(Dtype expected) const {
  if (dtype == expected) return;
  throw py::type_error(std::string(name) + " must be " + kDtypes[int(expected)].name + ", got " +
                       kDtypes[int(dtype)].name);
}

void Tensor::require_contiguous(std::initializer_list<int64_t> shape) const {
  if (!std::equal(shape.begin(), shape.end(), sizes, sizes + rank)) {
    std::string expected;
    for (const int64_t size : shape)
      expected += (expected.empty() ? "" : ", ") + std::to_string(size);
    refuse(name, "must have the shape [" + expected + "]");
  }
  if (empty()) return;
  int64_t stride = width;
  for (int i = rank - 1; i >= 0; stride *= sizes[i--]) {
    if (sizes[i] > 1 && strides[i] != stride) refuse(name, "must be contiguous");
  }
}

void Tensor::require_beside(const Tensor& other) const {
  if (device != other.device) refuse(name, std::string("must be on the device of ") + other.name);
  if (empty() || other.empty()) return;
  if (reinterpret_cast<uintptr_t>(data) < end_address(other) &&
      reinterpret_cast<uintptr_t>(other.data) < end_address(*this)) {
    refuse(name, std::string("must not overlap ") + other.name);
  }
}

void Tensor::require_separate_rows() const {
  const int last = rank - 1;
  if (sizes[last] > 1 && strides[last] != width) refuse(name, "must have contiguous rows");
  int64_t extent = sizes[last] * width;
  bool placed[4] = {};
  for (int turn = 0; turn < last; ++turn) {
    int dim = -1;  // the one with the least stride of those left
    for (int i = 0; i < last; ++i) {
      if (!placed[i] && (dim < 0 || strides[i] < strides[dim])) dim = i;
    }
    placed[dim] = true;
    if (sizes[dim] > 1 && strides[dim] < extent) refuse(name, "must not overlap itself");
    extent += (sizes[dim] - 1) * strides[dim];
  }
}

View Tensor::per_token(Span samples, Span heads) const {
  if (rank < 1 || rank > 3) refuse(name, "must be [N], [B, N] or [B, H, N]");
  return view_of(*this, rank - 1, samples, heads);
}

View Tensor::per_sample(Span samples) const {
  if (rank > 1) refuse(name, "must be 0-dim or [B]");
  return view_of(*this, rank, samples, {0, 1});
}

View Tensor::per_entry(Span samples, Span heads) const {
  if (rank != 4) refuse(name, "must be [B, H, N, items]");
  return view_of(*this, 2, samples, heads);
}

void* Tensor::new_scratch(int64_t bytes, py::object& owner) const {
  const py::handle uint8 = torch_dtypes[int(Dtype::kUInt8)];
  owner = object.attr("new_empty")(bytes, py::arg("dtype") = uint8);
  return reinterpret_cast<void*>(call(owner, names.data_ptr).cast<uintptr_t>());
}

}  // namespace pymask
