// Checks and decodes the integers that pymask/_lowering.py writes.
#pragma once

#include <vector>

#include "tensor.h"

namespace pymask {

// Any program that this returns is safe to run, whatever its tensors hold.
Program decode_program(const std::vector<int64_t>& code, const pybind11::list& tensors,
                       const Tensor& out, int64_t rows, int64_t columns);

// `q - left <= k <= q + right and valid[b, k]`, whose only view is `valid`.
Program padded_window_program(const Tensor& out, const Tensor& valid, int64_t left, int64_t right,
                              int64_t q_offset, int64_t kv_offset);

}  // namespace pymask
