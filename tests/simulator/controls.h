// What the tests set and read back, through ctypes.
#pragma once

#include <cstdint>
#include <string>

// Mirrored by Controls in __init__.py.
struct Controls {
  int64_t seed, runs_ptx, multiprocessors;
  int64_t first_blocks, last_blocks;  // run only these many of each grid, unless both are 0
  int64_t sampled_blocks;             // run only these many, drawn at random, unless 0
  int64_t driver_error, image_error, launch_error, torch_error;
  int64_t blocks, blocks_run;
  // The rest is counted in PTX only.
  int64_t instructions, weighted_instructions;  // issued by warps
  int64_t longest_warp;                         // in weighted instructions
  int64_t vector_stores, scattered_stores;      // by lanes; the latter are not beside a neighbour's
  int64_t loaded_bytes, loaded_sectors;         // a warp's load fetches whole sectors of 32 bytes
};

extern "C" __attribute__((visibility("default"))) Controls controls;

void record_event(const std::string& event);
void set_failure(const std::string& message);
