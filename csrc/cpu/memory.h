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

}  // namespace stereosr
