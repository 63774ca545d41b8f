#include "cuda/launch.cuh"
#include "runtime/torch_runtime.h"

namespace pymask::cuda {
namespace {

// Compiled for the same GPUs as the real kernels.
__global__ void probe_kernel() {}

std::string explained(cudaError_t status) {
  cudaGetLastError();  // or the runtime would keep it
  const std::string cause = cudaGetErrorString(status);
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
      return "the CUDA driver is too old (" + cause +
             "). Update it, or rebuild pymask with an nvcc that it supports";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return "the kernels do not load on this GPU (" + cause +
             "). Rebuild pymask with the GPU's compute capability in TORCH_CUDA_ARCH_LIST";
    default:
      return "CUDA cannot use this GPU now (" + cause + "). pymask tries again at each call";
  }
}

}  // namespace

std::string problem(int device) {
  int devices = 0;
  cudaError_t status = cudaGetDeviceCount(&devices);
  if (status != cudaSuccess) return explained(status);
  try {
    const torch_runtime::DeviceGuard guard(device);
    torch_runtime::current_stream(device);
    cudaFuncAttributes attributes;
    status = cudaFuncGetAttributes(&attributes, probe_kernel);
  } catch (const std::runtime_error& error) {
    return std::string(error.what()) + ". Install a CUDA build of torch 2.10 or later";
  }
  return status == cudaSuccess ? "" : explained(status);
}

}  // namespace pymask::cuda
