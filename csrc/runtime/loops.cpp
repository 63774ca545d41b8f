#include "runtime/loops.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>

#include "runtime/torch_runtime.h"

namespace pymask::loops {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kBetweenChecks(100);

struct Stopped {};

struct Loop {
  const std::function<void(int64_t, int64_t)>& body;
  const std::thread::id caller = std::this_thread::get_id();
  Clock::time_point next_check = Clock::now() + kBetweenChecks;
  std::atomic<int> running{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error = nullptr;
};

void (*interrupt_check)() = nullptr;
thread_local Loop* current = nullptr;

// torch's C interface would swallow an exception, so it is carried around it.
template <class Work>
void catching(Loop& loop, const Work& work) {
  Loop* const outer = std::exchange(current, &loop);  // a signal handler may build a mask too
  try {
    work();
  } catch (...) {
    if (!loop.failed.exchange(true)) loop.error = std::current_exception();
  }
  current = outer;
}

void run_share(int64_t begin, int64_t end, void* context) {
  Loop& loop = *static_cast<Loop*>(context);
  ++loop.running;
  catching(loop, [&] { loop.body(begin, end); });
  --loop.running;
  if (std::this_thread::get_id() != loop.caller) return;
  // Only this thread can notice a signal, so it keeps watch until the others are done.
  catching(loop, [&] {
    while (loop.running > 0) {
      poll();
      std::this_thread::yield();
    }
  });
}

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  Loop loop{body};
  if (count <= grain) {
    run_share(0, count, &loop);
  } else {
    torch_runtime::share_out(count, grain, run_share, &loop);
  }
  if (loop.error) std::rethrow_exception(loop.error);
}

void poll() {
  Loop& loop = *current;
  if (loop.failed) throw Stopped();
  if (std::this_thread::get_id() != loop.caller || Clock::now() < loop.next_check) return;
  interrupt_check();
  loop.next_check = Clock::now() + kBetweenChecks;
}

}  // namespace pymask::loops
