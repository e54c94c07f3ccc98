// Runs each of a block's threads on a real one, so that the sanitizers can follow them.
#pragma once
#include <barrier>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

namespace emulation {

inline thread_local std::barrier<>* block_barrier;

inline void barrier() { block_barrier->arrive_and_wait(); }

inline void run_blocks(unsigned first, unsigned blocks, unsigned threads, const std::function<void()>& body) {
  std::deque<std::barrier<>> barriers;
  for (unsigned block = 0; block < blocks; ++block) barriers.emplace_back(threads);
  std::barrier<> between_blocks(threads);  // blocks take turns with the shared memory
  std::vector<std::thread> workers;
  for (unsigned thread = 0; thread < threads; ++thread) {
    workers.emplace_back([&, thread] {
      threadIdx.x = thread;
      for (blockIdx.x = first; blockIdx.x < blocks; ++blockIdx.x) {
        block_barrier = &barriers[blockIdx.x];
        body();
        block_barrier->arrive_and_drop();
        between_blocks.arrive_and_wait();
      }
    });
  }
  for (std::thread& worker : workers) worker.join();
}

}  // namespace emulation
