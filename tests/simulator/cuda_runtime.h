// Stands in for CUDA's header, so that the host compiler builds the real .cu files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaStream_t = struct CUstream_st*;

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInsufficientDriver = 35,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorLaunchFailure = 719,
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

struct cudaFuncAttributes {};

namespace simulator {
enum class WarpOp { kSync, kVote, kShuffle };
// Waits for the whole warp, and returns what each lane brought.
const uint64_t* exchange(WarpOp op, unsigned mask, uint64_t value);
void record_vector_store(const void* address);
cudaError_t launch(const cudaLaunchConfig_t& config, size_t parameter_bytes,
                   const std::function<void()>& thread);
cudaError_t load_kernel();
}  // namespace simulator

struct alignas(16) uint4 {
  uint32_t x, y, z, w;

  void operator=(const uint4& other) {
    simulator::record_vector_store(this);
    x = other.x, y = other.y, z = other.z, w = other.w;
  }
};

inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(int(bits)); }
inline void __syncwarp() { simulator::exchange(simulator::WarpOp::kSync, ~0u, 0); }

inline unsigned __ballot_sync(unsigned mask, bool predicate) {
  const uint64_t* votes = simulator::exchange(simulator::WarpOp::kVote, mask, predicate);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

inline bool __any_sync(unsigned mask, bool predicate) { return __ballot_sync(mask, predicate); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return T(simulator::exchange(simulator::WarpOp::kShuffle, mask, uint64_t(value))[lane % 32]);
}

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDeviceCount(int* count);

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return simulator::load_kernel();
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  size_t bytes = 0;
  ((bytes += -bytes % alignof(Parameters) + sizeof(Parameters)), ...);
  return simulator::launch(*config, bytes, [&] { kernel(arguments...); });
}
