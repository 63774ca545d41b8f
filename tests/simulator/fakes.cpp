// Recording fakes of the CUDA runtime's queries and of torch's device guard and stream.
#include <cstring>

#include "controls.h"
#include "cuda_runtime.h"

namespace {

std::string events, failure;

int32_t create_guard(int32_t device, void** handle) {
  record_event("guard " + std::to_string(device));
  *handle = &events;
  return 0;
}

int32_t delete_guard(void* handle) {
  record_event(handle == &events ? "unguard" : "unguard with a wrong handle");
  return 0;
}

int32_t current_stream(int32_t device, void** stream) {
  *stream = reinterpret_cast<void*>(intptr_t(1000 + device));
  return int32_t(controls.torch_error);
}

}  // namespace

void record_event(const std::string& event) {
  if (events.size() < 1 << 16) events += event + "\n";
}

void set_failure(const std::string& message) { failure = message; }

const char* cudaGetErrorString(cudaError_t status) {
  if (status == cudaErrorInsufficientDriver) return "driver version is insufficient";
  if (status == cudaErrorNoKernelImageForDevice) return "no kernel image is available";
  if (status == cudaErrorMemoryAllocation) return "out of memory";
  return failure.c_str();
}

cudaError_t cudaGetLastError() {
  record_event("error cleared");
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 8;
  return cudaError_t(controls.driver_error);
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = int(controls.multiprocessors);
  return cudaSuccess;
}

cudaError_t simulator::load_kernel() { return cudaError_t(controls.image_error); }

#pragma GCC visibility push(default)
extern "C" {

Controls controls;

const char* take_events() {
  static std::string taken;
  taken = std::move(events);
  events.clear();
  return taken.c_str();
}

// The linker sends torch_runtime.cpp's look-ups here. The thread pool stays the real one.
void* __real_dlopen(const char* name, int flags);
void* __real_dlsym(void* handle, const char* name);

void* __wrap_dlopen(const char* name, int flags) {
  return std::strcmp(name, "libtorch_cuda.so") == 0 ? &events : __real_dlopen(name, flags);
}

void* __wrap_dlsym(void* handle, const char* name) {
  const std::string symbol = name;
  if (handle == &events) {
    return symbol == "aoti_torch_get_current_cuda_stream" ? (void*)current_stream : nullptr;
  }
  void* real = __real_dlsym(handle, name);
  if (real && symbol == "aoti_torch_create_device_guard") return (void*)create_guard;
  if (real && symbol == "aoti_torch_delete_device_guard") return (void*)delete_guard;
  return real;
}
}
#pragma GCC visibility pop
