// Runs a block's threads in turn on the calling thread, each up to its next barrier. Fast, but blind to races.
#pragma once
#include <ucontext.h>

#include <functional>
#include <memory>

namespace emulation {

struct Fiber {
  static constexpr size_t kStackBytes = 1 << 16;
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  bool finished;
};

inline ucontext_t scheduler;
inline Fiber fibers[kMostThreads];
inline const std::function<void()>* fiber_body;

inline void barrier() { swapcontext(&fibers[threadIdx.x].context, &scheduler); }

[[noreturn]] inline void run_fiber() {
  while (true) {
    (*fiber_body)();
    fibers[threadIdx.x].finished = true;
    barrier();
  }
}

inline void run_blocks(unsigned first, unsigned blocks, unsigned threads, const std::function<void()>& body) {
  static unsigned created = 0;
  for (; created < threads; ++created) {
    Fiber& fiber = fibers[created];
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = fiber.stack.get();
    fiber.context.uc_stack.ss_size = Fiber::kStackBytes;
    makecontext(&fiber.context, run_fiber, 0);
  }
  fiber_body = &body;
  for (blockIdx.x = first; blockIdx.x < blocks; ++blockIdx.x) {
    for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].finished = false;
    for (unsigned running = threads; running;) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        Fiber& fiber = fibers[threadIdx.x];
        if (fiber.finished) continue;
        swapcontext(&scheduler, &fiber.context);
        running -= fiber.finished;
      }
    }
  }
}

}  // namespace emulation
