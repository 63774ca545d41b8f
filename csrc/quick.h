// The native half of pymask/_quick.py.
#pragma once

#include <pybind11/pybind11.h>

namespace pymask {

// Called once, on import.
void prepare_quick_path();

// A new mask of `q - left <= k <= q + right and valid[b, k]`, or None where the general path must
// decide. A bound of None is open, and a q_offset of None is the default.
pybind11::object padded_window(pybind11::handle valid, pybind11::handle left,
                               pybind11::handle right, pybind11::handle q_len,
                               pybind11::handle kv_len, pybind11::handle q_offset,
                               pybind11::handle kv_offset, pybind11::handle dtype, uint64_t hidden);

}  // namespace pymask
