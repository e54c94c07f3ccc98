#include "memory.h"

#include <new>

namespace stereosr {

constexpr std::align_val_t kCacheLine{64};

Buffer::Buffer(int64_t floats) : data(new (kCacheLine) float[floats]) {}

Buffer::~Buffer() { operator delete[](data, kCacheLine); }

}  // namespace stereosr
