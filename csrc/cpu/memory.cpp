#include "memory.h"

#include <sys/mman.h>

#include <new>

namespace stereosr {

constexpr std::align_val_t kCacheLine{64};

Buffer::Buffer(int64_t floats) : data(new (kCacheLine) float[floats]) {}

Buffer::~Buffer() { operator delete[](data, kCacheLine); }

void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t huge_page = 2 << 20;
  const uintptr_t first = (reinterpret_cast<uintptr_t>(start) + huge_page - 1) / huge_page * huge_page;
  const uintptr_t last = (reinterpret_cast<uintptr_t>(start) + bytes) / huge_page * huge_page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace stereosr
