#include "cuda/launch.cuh"
#include "runtime/torch_runtime.h"

namespace pymask::cuda {
namespace {

// Compiled for the same GPUs as the real kernels.
__global__ void probe_kernel() {}

}  // namespace

std::string problem(int device) {
  int devices = 0;
  cudaError_t status = cudaGetDeviceCount(&devices);
  if (status != cudaSuccess) {
    return std::string("the CUDA driver is unusable (") + cudaGetErrorString(status) +
           "). Update it, or rebuild pymask with an nvcc that it supports";
  }
  try {
    const torch_runtime::DeviceGuard guard(device);
    torch_runtime::current_stream(device);
    cudaFuncAttributes attributes;
    status = cudaFuncGetAttributes(&attributes, probe_kernel);
  } catch (const std::runtime_error& error) {
    return std::string(error.what()) + ". Install a CUDA build of torch 2.10 or later";
  }
  if (status == cudaSuccess) return "";
  return std::string("the kernels do not load on this GPU (") + cudaGetErrorString(status) +
         "). Rebuild pymask with the GPU's compute capability in TORCH_CUDA_ARCH_LIST";
}

}  // namespace pymask::cuda
