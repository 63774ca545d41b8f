// A CUDA thread's stack on the host. It runs a function for ever, yielding as it likes.
#pragma once

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <vector>

class Fiber {
 public:
  explicit Fiber(void (*body)()) : body_(body), stack_(128 << 10) {}

  void resume() {
    running_ = this;
    start_switch(stack_.data(), stack_.size());
    if (started_) {
      jump(scheduler_, paused_);
    } else {
      started_ = true;
      start();
    }
    finish_switch(nullptr, nullptr);
  }

  static void yield() {
    start_switch(scheduler_stack_, scheduler_stack_size_);
    jump(running_->paused_, scheduler_);
    finish_switch(&scheduler_stack_, &scheduler_stack_size_);
  }

 private:
  // swapcontext makes a system call, which would be most of a test's time.
  using Place = void* [5];
#define UNINSTRUMENTED __attribute__((noinline, no_sanitize("address", "undefined")))
  UNINSTRUMENTED static void go(Place to) { __builtin_longjmp(to, 1); }
  UNINSTRUMENTED static void jump(Place from, Place to) {
    if (!__builtin_setjmp(from)) go(to);
  }
  UNINSTRUMENTED void start() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack_.data(), 0, stack_.size()};
    context.uc_link = nullptr;
    makecontext(&context, enter, 0);
    if (!__builtin_setjmp(scheduler_)) setcontext(&context);
  }
  static void enter() {
    finish_switch(&scheduler_stack_, &scheduler_stack_size_);
    running_->body_();
  }

#ifdef __SANITIZE_ADDRESS__
  static void start_switch(const void* stack, size_t size) {
    __sanitizer_start_switch_fiber(nullptr, stack, size);
  }
  static void finish_switch(const void** stack, size_t* size) {
    __sanitizer_finish_switch_fiber(nullptr, stack, size);
  }
#else
  static void start_switch(const void*, size_t) {}
  static void finish_switch(const void**, size_t*) {}
#endif

  void (*body_)();
  std::vector<char> stack_;
  Place paused_;
  bool started_ = false;
  static inline Fiber* running_;
  static inline Place scheduler_;
  static inline const void* scheduler_stack_;
  static inline size_t scheduler_stack_size_;
};
