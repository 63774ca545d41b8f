// Runs a validated job on the CPU, or on a GPU under its guard and on its current stream.
#pragma once

#include "kernels.h"
#include "tensor.h"
#include "torch_runtime.h"

namespace pymask {

constexpr bool kHasCuda = sizeof(PYMASK_CUDA_ARCHS) > 1;

template <class OnCpu, class OnCuda>
void run(int device, OnCpu on_cpu, [[maybe_unused]] OnCuda on_cuda) {
  const pybind11::gil_scoped_release unlocked;
  if (device == kCpu) return on_cpu();
  if constexpr (kHasCuda) {
    const torch_runtime::DeviceGuard guard(device);
    on_cuda(torch_runtime::current_stream(device));
  } else {
    throw std::runtime_error("this build of pymask has no CUDA kernels");
  }
}

inline void write_dense(const Program& program, const Tensor& out, int device, uint64_t hidden,
                        bool unmask) {
  const bool additive = out.encoding == Encoding::kFloating;
  const DenseJob job{out.data,  out.strides[0], out.strides[2], !additive, additive ? hidden : 0,
                     out.width, unmask};
  run(
      device, [&] { cpu::dense(program, job); },
      [&](auto stream) { cuda::dense(program, job, stream); });
}

}  // namespace pymask
