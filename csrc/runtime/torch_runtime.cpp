#include "runtime/torch_runtime.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace pymask::torch_runtime {
namespace {

#ifdef __APPLE__
constexpr char kCpuLibrary[] = "@rpath/libtorch_cpu.dylib";
#else
constexpr char kCpuLibrary[] = "libtorch_cpu.so";
#endif
constexpr char kCudaLibrary[] = "libtorch_cuda.so";

// RTLD_DEFAULT would miss libraries that torch loaded privately.
template <class Function>
Function* find(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = handle ? dlsym(handle, name) : nullptr;
  if (!symbol) throw std::runtime_error(std::string(name) + " was not found in " + library);
  return reinterpret_cast<Function*>(symbol);
}

struct CpuSymbols {
  using ParallelFor = int32_t(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
  using CreateGuard = int32_t(int32_t, void**);
  using DeleteGuard = int32_t(void*);

  ParallelFor* parallel_for = find<ParallelFor>(kCpuLibrary, "torch_parallel_for");
  CreateGuard* create_guard = find<CreateGuard>(kCpuLibrary, "aoti_torch_create_device_guard");
  DeleteGuard* delete_guard = find<DeleteGuard>(kCpuLibrary, "aoti_torch_delete_device_guard");
};

const CpuSymbols& cpu_symbols() {
  static const CpuSymbols symbols;
  return symbols;
}

void check(int32_t status, const char* action) {
  if (status != 0) throw std::runtime_error(std::string("torch could not ") + action);
}

}  // namespace

void require_cpu_symbols() { cpu_symbols(); }

void share_out(int64_t count, int64_t grain, void (*run)(int64_t, int64_t, void*), void* context) {
  check(cpu_symbols().parallel_for(0, count, grain, run, context), "run a parallel loop");
}

void* current_stream(int device) {
  static auto* const get =
      find<int32_t(int32_t, void**)>(kCudaLibrary, "aoti_torch_get_current_cuda_stream");
  void* stream = nullptr;
  check(get(device, &stream), "give its current CUDA stream");
  return stream;
}

DeviceGuard::DeviceGuard(int device) {
  check(cpu_symbols().create_guard(device, &handle_), "select the CUDA device");
}

DeviceGuard::~DeviceGuard() { cpu_symbols().delete_guard(handle_); }

}  // namespace pymask::torch_runtime
