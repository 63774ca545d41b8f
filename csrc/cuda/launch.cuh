// Every kernel is launched from here. Most give one task to each warp.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace pymask::cuda {

constexpr int kLanes = 32, kWarpsPerBlock = 4, kThreadsPerBlock = kLanes * kWarpsPerBlock;
constexpr uint32_t kAllLanes = 0xffffffff;

extern __shared__ uint32_t shared_words[];

__device__ __forceinline__ int lane_index() { return threadIdx.x % kLanes; }

__device__ __forceinline__ int64_t block_index() {
  return int64_t(blockIdx.y) * gridDim.x + blockIdx.x;
}

__device__ __forceinline__ int64_t task_index() {
  return block_index() * kWarpsPerBlock + threadIdx.x / kLanes;
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("a pymask CUDA kernel did not launch: ") +
                           cudaGetErrorString(status));
}

// How many SMs the current GPU has.
inline int multiprocessors() {
  int device = 0, count = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

// The grid may have a few more blocks than were asked for.
template <class... Parameters>
void launch_blocks(void (*kernel)(Parameters...), int64_t blocks, int threads, size_t shared_bytes,
                   const Queue& queue, const Parameters&... arguments) {
  const int64_t layers = ceil_div(blocks, INT32_MAX);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(ceil_div(blocks, layers)), unsigned(layers));
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), int64_t tasks, size_t shared_bytes, const Queue& queue,
            const Parameters&... arguments) {
  launch_blocks(kernel, ceil_div(tasks, kWarpsPerBlock), kThreadsPerBlock, shared_bytes, queue,
                arguments...);
}

}  // namespace pymask::cuda
