// What is borrowed from torch. Its stable C symbols are looked up at run time, so that one binary
// serves every torch version and builds without it.
#pragma once

#include <cstdint>

namespace pymask::torch_runtime {

// Throws if the loaded torch lacks a symbol that the CPU kernels need.
void require_cpu_symbols();

// Splits [0, count) over torch's thread pool. `run` must not throw.
void share_out(int64_t count, int64_t grain, void (*run)(int64_t, int64_t, void*), void* context);

void* current_stream(int device);

class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  void* handle_ = nullptr;
};

}  // namespace pymask::torch_runtime
