// A program as a kernel's parameter.
#pragma once

#include "cuda/launch.cuh"

namespace pymask::cuda {

// With the rest of a kernel's parameters, this stays under CUDA's limit of 4 KiB.
struct TableBytes {
  static constexpr int64_t kWords = 448, kSize = kWords * sizeof(uint64_t);
  uint64_t words[kWords];
};

struct DeviceProgram : Geometry {
  Layout layout;
  const char* uploaded;  // the tables, if they do not fit below
  TableBytes tables;

  __device__ __forceinline__ Plane plane(int64_t flat) const {
    const char* start = uploaded ? uploaded : reinterpret_cast<const char*>(tables.words);
    return heads == 1 ? layout.plane(start, flat, 0)
                      : layout.plane(start, flat / heads, flat % heads);
  }
};

// Usual programs fit, and cost nothing. Larger ones are uploaded by launches, which a graph can
// replay.
DeviceProgram to_device(const Program& program, const Queue& queue);

}  // namespace pymask::cuda
