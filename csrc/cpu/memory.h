#pragma once
#include <cstddef>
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

// Asks for huge pages behind a large fresh allocation: faulting in small ones can cost more than the kernel itself.
void prefer_huge_pages(void* start, size_t bytes);

}  // namespace stereosr
