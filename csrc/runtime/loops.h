// Parallel loops that carry exceptions to their caller, and that Ctrl-C can stop.
#pragma once

#include <cstdint>
#include <functional>

namespace pymask::loops {

// `check` runs on a loop's calling thread about ten times a second, and throws to stop the loop.
void set_interrupt_check(void (*check)());

// Splits [0, count) over torch's thread pool.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

// A body calls this between pieces of work. It throws once the loop has been stopped.
void poll();
// A poll reads the clock, which is nothing beside this many cells or bytes.
constexpr int64_t kWorkBetweenPolls = 1 << 20;

}  // namespace pymask::loops
