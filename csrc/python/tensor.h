// Reads a torch.Tensor through its Python attributes, which needs no torch header.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <string>

#include "core/view.h"

namespace pymask {

enum class Dtype {
  kInt64,
  kBool,
  kFloat32,
  kBFloat16,
  kUInt8,
  kInt32,
  kFloat16,
  kFloat64,
  kInt16,
  kInt8,
  kUInt16,
  kUInt32,
  kUInt64
};

constexpr int kCpu = -1;
constexpr int64_t kMaxLength = INT32_MAX;

[[noreturn]] void refuse(const char* name, const std::string& requirement);

// Pointers cross into the kernels from here, so every property that they rely on is checked.
struct Tensor {
  Tensor(pybind11::handle object, const char* name);

  bool empty() const;
  Span samples() const { return {0, rank == 2 ? sizes[0] : 1}; }  // of a per-token tensor
  void require_aligned() const;
  void require_dtype(Dtype expected) const;
  void require_contiguous(std::initializer_list<int64_t> shape) const;
  // For an output: the same device as `other`, and no memory in common with it.
  void require_beside(const Tensor& other) const;
  // No two elements share memory, and the last dimension is contiguous.
  void require_separate_rows() const;
  // [N], [B, N] or [B, H, N]; 0-dim or [B]; and [B, H, N, items]. Each view starts at the first of
  // the given samples and heads.
  View per_token(Span samples, Span heads = {0, 1}) const;
  View per_sample(Span samples) const;
  View per_entry(Span samples, Span heads) const;
  // New memory on the same device, which lives as long as `owner`.
  void* new_scratch(int64_t bytes, pybind11::object& owner) const;

  pybind11::handle object;
  const char* name;
  char* data;
  Dtype dtype;
  uint8_t width;
  Encoding encoding;
  int device, rank;
  int64_t sizes[4], strides[4];  // strides in bytes
};

// Looks up the Python objects that Tensor compares with. Called once, on import.
void prepare_tensor_reading();

}  // namespace pymask
