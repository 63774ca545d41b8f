// Stands in for CUDA's header, so that the host compiler builds the real .cu files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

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
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInsufficientDriver = 35,
  cudaErrorInvalidDeviceFunction = 98,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorLaunchFailure = 719,
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

struct cudaFuncAttributes {};

enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 16 };

namespace simulator {

struct Launch {
  cudaLaunchConfig_t config;
  const void* kernel;
  std::function<void()> thread;
  std::vector<char> parameters;  // laid out as a GPU gets them

  template <class T>
  void add_parameter(const T& value) {
    const size_t offset = parameters.size() + -parameters.size() % alignof(T);
    parameters.resize(offset + sizeof(T));
    std::memcpy(&parameters[offset], &value, sizeof(T));
  }
};

cudaError_t run(const Launch& launch);
cudaError_t load_kernel();

enum class Meeting { kWarp, kVote, kShuffle, kBlock, kEnd, kPartOfWarp };
// Waits for the whole warp or block, and returns what each lane of the warp brought.
const uint64_t* meet(Meeting meeting, unsigned mask, uint64_t value);

inline unsigned lanes_with(const uint64_t* brought, uint64_t value) {
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(brought[lane] == value) << lane;
  return bits;
}

}  // namespace simulator

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }
inline size_t __cvta_generic_to_global(const void* place) { return size_t(place); }
inline void* __cvta_global_to_generic(size_t place) { return reinterpret_cast<void*>(place); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(int(bits)); }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) << (shift < 32 ? shift : 32) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) >> shift % 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) >> (shift < 32 ? shift : 32);
}
inline int atomicAdd(int* target, int value) { return (*target += value) - value; }
inline int atomicMin(int* target, int value) {
  return std::exchange(*target, value < *target ? value : int(*target));
}
inline int atomicCAS(int* target, int expected, int value) {
  return std::exchange(*target, *target == expected ? value : int(*target));
}
inline void __syncwarp() { simulator::meet(simulator::Meeting::kWarp, ~0u, 0); }
inline void __syncthreads() { simulator::meet(simulator::Meeting::kBlock, ~0u, 0); }

inline unsigned __ballot_sync(unsigned mask, bool predicate) {
  return simulator::lanes_with(simulator::meet(simulator::Meeting::kVote, mask, predicate), true);
}

inline bool __any_sync(unsigned mask, bool predicate) { return __ballot_sync(mask, predicate); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return T(simulator::meet(simulator::Meeting::kShuffle, mask, uint64_t(value))[lane & 31]);
}

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return simulator::load_kernel();
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  simulator::Launch launch{
      *config, reinterpret_cast<const void*>(kernel), [&] { kernel(arguments...); }, {}};
  (launch.add_parameter<Parameters>(arguments), ...);
  return simulator::run(launch);
}
