// Every kernel gives one task to each warp, and is launched from here.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace pymask::cuda {

constexpr int kLanes = 32, kWarpsPerBlock = 4, kThreadsPerBlock = kLanes * kWarpsPerBlock;
constexpr uint32_t kAllLanes = 0xffffffff;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kLanes; }

__device__ __forceinline__ int64_t task_index() {
  const int64_t block = int64_t(blockIdx.y) * gridDim.x + blockIdx.x;
  return block * kWarpsPerBlock + threadIdx.x / kLanes;
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), int64_t tasks, size_t shared_bytes, const Queue& queue,
            const Parameters&... arguments) {
  const int64_t blocks = ceil_div(tasks, kWarpsPerBlock), layers = ceil_div(blocks, INT32_MAX);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(ceil_div(blocks, layers)), unsigned(layers));
  config.blockDim = dim3(kThreadsPerBlock);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("a pymask CUDA kernel did not launch: ") +
                             cudaGetErrorString(status));
  }
}

}  // namespace pymask::cuda
