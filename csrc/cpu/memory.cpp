#include "memory.h"

#include <new>

namespace stereosr {

constexpr std::align_val_t kCacheLine{64};

Buffer::Buffer(int64_t floats) : data(new (kCacheLine) float[floats]) {}

Buffer::~Buffer() { operator delete[](data, kCacheLine); }

float* own_scratch() {
  thread_local const Buffer memory(kOwnScratch);
  return memory.data;
}

}  // namespace stereosr
