// The CUDA runtime that torch sees on the mock: memory is the host's, and kernels are only counted.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>

// Mirrored by State in __init__.py.
struct State {
  int64_t capability, shared_bytes, is_capturing, is_dry;
  int64_t launches, uploads, downloads, syncs;
};

namespace {

constexpr int kMultiprocessors = 132, kMaxGridX = INT32_MAX, kMaxGridYZ = 65535;
constexpr size_t kMemory = size_t(80) << 30, kPage = 4096, kLargestDryCopy = 1 << 20;

using Clock = std::chrono::steady_clock;

thread_local cudaError_t last_error;
thread_local bool has_stand_in;
thread_local dim3 pushed_grid, pushed_block;

}  // namespace

extern "C" {

State state;

// Says whether Python supplies the values of this thread's launches. It returns the last setting.
bool set_has_stand_in(bool value) {
  const bool before = has_stand_in;
  has_stand_in = value;
  return before;
}

static cudaError_t launch(dim3 grid) {
  ++state.launches;
  // Such a kernel would leave its output unwritten, in silence.
  if (!has_stand_in) return last_error = cudaErrorNotSupported;
  const bool fits = grid.x && grid.y && grid.z && grid.y <= kMaxGridYZ && grid.z <= kMaxGridYZ;
  return fits ? cudaSuccess : last_error = cudaErrorInvalidConfiguration;
}

static cudaError_t synchronize() {
  ++state.syncs;
  return state.is_capturing ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

// Launches

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3, void**, size_t, cudaStream_t) {
  return launch(grid);
}
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3 grid, dim3, void**, size_t, cudaStream_t) {
  return launch(grid);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->gridDim);
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t, void*) {
  pushed_grid = grid;
  pushed_block = block;
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t*, void*) {
  *grid = pushed_grid;
  *block = pushed_block;
  return cudaSuccess;
}
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = state.capability;
  attributes->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// The device

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  strcpy(device->name, "Mock GPU");
  device->major = state.capability / 10;
  device->minor = state.capability % 10;
  device->multiProcessorCount = kMultiprocessors;
  device->warpSize = 32;
  device->totalGlobalMem = kMemory;
  device->l2CacheSize = 50 << 20;
  device->regsPerBlock = device->regsPerMultiprocessor = 65536;
  device->maxThreadsPerBlock = device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024;
  device->maxThreadsDim[2] = 64;
  device->maxThreadsPerMultiProcessor = 2048;
  device->maxBlocksPerMultiProcessor = 32;
  device->maxGridSize[0] = kMaxGridX;
  device->maxGridSize[1] = device->maxGridSize[2] = kMaxGridYZ;
  device->sharedMemPerBlock = 48 << 10;
  device->sharedMemPerBlockOptin = state.shared_bytes;
  device->sharedMemPerMultiprocessor = state.shared_bytes + 1024;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
      *value = kMultiprocessors;
      return cudaSuccess;
    case cudaDevAttrComputeCapabilityMajor:
      *value = state.capability / 10;
      return cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor:
      *value = state.capability % 10;
      return cudaSuccess;
    case cudaDevAttrMaxGridDimX:
      *value = kMaxGridX;
      return cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      *value = state.shared_bytes;
      return cudaSuccess;
    default:
      *value = 1;  // clocks and widths, which nothing here depends on
      return cudaSuccess;
  }
}
int cuDevicePrimaryCtxGetState(int, unsigned*, int* is_active) {
  *is_active = 1;
  return 0;
}
int cuCtxGetCurrent(void** context) {
  *context = &state;
  return 0;
}

// Memory. Pages that nothing touches cost nothing, so a dry run may have a real model's sizes.

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  void* mapped = mmap(nullptr, kPage + bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (bytes > kMemory || mapped == MAP_FAILED) return cudaErrorMemoryAllocation;
  *static_cast<size_t*>(mapped) = kPage + bytes;
  *pointer = static_cast<char*>(mapped) + kPage;
  return cudaSuccess;
}
cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  void* mapped = static_cast<char*>(pointer) - kPage;
  munmap(mapped, *static_cast<size_t*>(mapped));
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  *pointer = malloc(bytes);
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* pointer) {
  free(pointer);
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = *total = kMemory;
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  ++(kind == cudaMemcpyHostToDevice   ? state.uploads
     : kind == cudaMemcpyDeviceToHost ? state.downloads
                                      : state.launches);
  if (!state.is_dry || bytes <= kLargestDryCopy) memmove(to, from, bytes);
  return cudaSuccess;
}
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return launch(dim3()); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  *attributes = {};
  return cudaSuccess;
}

// Streams and events. All work is done by the time that its call returns.

cudaError_t cudaStreamSynchronize(cudaStream_t) { return synchronize(); }
cudaError_t cudaDeviceSynchronize() { return synchronize(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return synchronize(); }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  *stream = reinterpret_cast<cudaStream_t>(new char);
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = reinterpret_cast<cudaEvent_t>(new Clock::time_point);
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<Clock::time_point*>(event);
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  *reinterpret_cast<Clock::time_point*>(event) = Clock::now();
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto at = [](cudaEvent_t event) { return *reinterpret_cast<Clock::time_point*>(event); };
  *milliseconds = std::chrono::duration<float, std::milli>(at(end) - at(start)).count();
  return cudaSuccess;
}

}  // extern "C"

// These have nothing to do. The header declares some, so each gets its symbol by a label.
#define SUCCEEDS(name)             \
  int succeed_##name() asm(#name); \
  int succeed_##name() { return 0; }

SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaSetDevice)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
