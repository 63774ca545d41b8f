// Runs a validated job on the CPU, or on a GPU under its guard and on its current stream.
#pragma once

#include <vector>

#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "python/tensor.h"
#include "runtime/torch_runtime.h"

namespace pymask {

constexpr bool kHasCuda = sizeof(PYMASK_CUDA_ARCHS) > 1;

// The job runs on the device of `beside`.
template <class OnCpu, class OnCuda>
void run(const Tensor& beside, OnCpu on_cpu, [[maybe_unused]] OnCuda on_cuda) {
  std::vector<pybind11::object>
      scratch;  // from torch's allocator, which orders reuse on the stream
  const pybind11::gil_scoped_release unlocked;
  if (beside.device == kCpu) return on_cpu();
  if constexpr (kHasCuda) {
    const torch_runtime::DeviceGuard guard(beside.device);
    const auto allocate = [&](int64_t bytes) -> void* {
      const pybind11::gil_scoped_acquire locked;
      return beside.new_scratch(bytes, scratch.emplace_back());
    };
    on_cuda(cuda::Queue{torch_runtime::current_stream(beside.device), allocate});
  } else {
    throw std::runtime_error("this build of pymask has no CUDA kernels");
  }
}

}  // namespace pymask
