#include "memory.h"

#include <cstdlib>
#include <memory>
#include <new>

namespace stereosr {

constexpr std::align_val_t kCacheLine{64};

Buffer::Buffer(int64_t floats) : data(new (kCacheLine) float[floats]) {}

Buffer::~Buffer() { operator delete[](data, kCacheLine); }

float* own_scratch() noexcept {
  thread_local std::unique_ptr<void, decltype(&std::free)> memory(nullptr, std::free);
  if (!memory) memory.reset(std::aligned_alloc(static_cast<size_t>(kCacheLine), kOwnScratch * sizeof(float)));
  return static_cast<float*>(memory.get());
}

void require_own_scratch() {
  if (!own_scratch()) throw std::bad_alloc();
}

}  // namespace stereosr
