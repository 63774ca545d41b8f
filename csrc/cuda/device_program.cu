#include "cuda/device_program.cuh"

namespace pymask::cuda {
namespace {

__global__ void __launch_bounds__(kThreadsPerBlock, 1)
    upload_kernel(const __grid_constant__ TableBytes piece, uint64_t* const target) {
  const int64_t word = task_index() * kLanes + lane_index();
  if (word < TableBytes::kWords) target[word] = piece.words[word];
}

}  // namespace

DeviceProgram to_device(const Program& program, const Queue& queue) {
  DeviceProgram copy{program, program.layout, nullptr, {}};
  const int64_t bytes = program.layout.bytes(), pieces = ceil_div(bytes, TableBytes::kSize);
  uint64_t* const target =
      pieces > 1 ? static_cast<uint64_t*>(queue.allocate(pieces * TableBytes::kSize)) : nullptr;
  copy.uploaded = reinterpret_cast<const char*>(target);
  for (int64_t piece = 0; piece < pieces; ++piece) {
    const int64_t done = piece * TableBytes::kSize;
    std::memcpy(copy.tables.words, program.tables + done, lesser(bytes - done, TableBytes::kSize));
    if (target) {
      launch(upload_kernel, ceil_div(TableBytes::kWords, kLanes), 0, queue, copy.tables,
             target + piece * TableBytes::kWords);
    }
  }
  return copy;
}

}  // namespace pymask::cuda
