// Checks and decodes the integers that pymask/_lowering.py writes.
#pragma once

#include <vector>

#include "tensor.h"

namespace pymask {

// Any program that this returns is safe to run, whatever its tensors hold.
Program decode_program(const std::vector<int64_t>& code, const pybind11::list& tensors,
                       const Tensor& out, int64_t rows, int64_t columns);

}  // namespace pymask
