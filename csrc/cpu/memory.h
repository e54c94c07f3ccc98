#pragma once
#include <cstdint>

namespace stereosr {

// Uninitialised floats on a cache-line boundary. It throws when memory runs out, so make it outside parallel regions.
class Buffer {
 public:
  explicit Buffer(int64_t floats);
  Buffer(const Buffer&) = delete;
  ~Buffer();

  float* const data;
};

constexpr int64_t kOwnScratch = 2 << 20;

// The calling thread's own `kOwnScratch` floats. They stay in its cache from one kernel to the next, and out of reach
// of other cores' prefetchers. Memory from the heap would have to be fetched from whichever core wrote it last.
// Null if memory has run out: an exception that leaves a parallel region would abort the process.
float* own_scratch() noexcept;

// Throws unless the calling thread has its scratch memory.
void require_own_scratch();

}  // namespace stereosr
