// What the tests set and read back, through ctypes.
#pragma once

#include <cstdint>
#include <string>

// Mirrored by Controls in __init__.py.
struct Controls {
  int64_t seed;
  int64_t first_blocks, last_blocks;  // run only these many of each grid, unless both are 0
  int64_t driver_error, image_error, launch_error, torch_error;
  int64_t blocks, vector_stores, scattered_stores;
};

extern "C" __attribute__((visibility("default"))) Controls controls;

void record_event(const std::string& event);
void set_failure(const std::string& message);
