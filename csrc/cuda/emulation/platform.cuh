// Stands in for ../platform.cuh, so that the same kernels and launches run on a CPU. Compile with
// -fno-strict-aliasing and this folder first on the include path, and with -DEMULATE_WITH_THREADS for a sanitizer.
#pragma once
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "half.h"

#define __global__ static  // AddressSanitizer guards a template's static arrays only if it is not exported
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

namespace emulation {

constexpr unsigned kMostThreads = 1024;

struct Index {
  unsigned x;
};

// A stream that is not null points to one of these. The launch then describes itself there, and runs only the
// blocks that were asked for.
struct Probe {
  int64_t last_blocks;
  int64_t blocks, threads;
  const char* signature;
};

}  // namespace emulation

inline thread_local emulation::Index threadIdx, blockIdx;
inline emulation::Index blockDim;

#ifdef EMULATE_WITH_THREADS
#include "threads.h"
#else
#include "fibers.h"
#endif

namespace emulation {

struct Copy {
  void* destination;
  const void* source;
  size_t bytes;
};

// A copy lands only when its thread commits it and waits, as late as a card may leave it.
inline std::vector<Copy> issued[kMostThreads], committed[kMostThreads];
inline std::mutex one_grid_at_a_time;

}  // namespace emulation

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

template <class T>
void __stwb(T* destination, T value) {
  *destination = value;
}

inline void __syncthreads() { emulation::barrier(); }

inline void __pipeline_memcpy_async(void* destination, const void* source, size_t bytes) {
  if ((reinterpret_cast<uintptr_t>(destination) | reinterpret_cast<uintptr_t>(source)) % bytes) {
    std::fputs("misaligned asynchronous copy\n", stderr);
    std::abort();
  }
  std::memset(destination, 0xff, bytes);  // NaN in every dtype
  emulation::issued[threadIdx.x].push_back({destination, source, bytes});
}

inline void __pipeline_commit() {
  auto &issued = emulation::issued[threadIdx.x], &committed = emulation::committed[threadIdx.x];
  committed.insert(committed.end(), issued.begin(), issued.end());
  issued.clear();
}

// Waits for everything: the kernels never leave a batch in flight.
inline void __pipeline_wait_prior(size_t) {
  auto& committed = emulation::committed[threadIdx.x];
  for (const auto& copy : committed) std::memcpy(copy.destination, copy.source, copy.bytes);
  committed.clear();
}

namespace stereosr::cuda {

template <auto Kernel, class... Arguments>
void start_grid(unsigned blocks, unsigned threads, void* stream, const Arguments&... arguments) {
  unsigned skipped = 0;
  if (auto* probe = static_cast<emulation::Probe*>(stream)) {
    *probe = {probe->last_blocks, blocks, threads, __PRETTY_FUNCTION__};
    if (probe->last_blocks < blocks) skipped = blocks - probe->last_blocks;
  }
  const std::lock_guard lock(emulation::one_grid_at_a_time);
  blockDim.x = threads;
  emulation::run_blocks(skipped, blocks, threads, [&] { Kernel(arguments...); });
}

}  // namespace stereosr::cuda
