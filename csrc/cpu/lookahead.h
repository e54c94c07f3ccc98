// Software prefetching. Kernels read in bursts and then compute, which leaves the hardware's prefetcher idle just when
// memory has time to spare.
#pragma once
#include "maps.h"

namespace stereosr::INSTRUCTION_SET {

constexpr Index kLineFloats = 16;

// Into the second-level cache. Any address will do: a prefetch never faults.
INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 2); }

INLINE const void* address(Map map) {
  return with_type(map, [](const auto* p) INLINED -> const void* { return p; });
}

INLINE void prefetch(Map map, Index count) {
  with_type(map, [=](const auto* p) INLINED {
    for (Index i = 0; i < count; i += kLineFloats * sizeof(float) / sizeof *p) prefetch(p + i);
  });
}

// Regions that will be needed soon, fetched a little at each of a known number of steps.
class Lookahead {
 public:
  explicit Lookahead(Index steps) : steps_(steps) {}

  void add(Map map, Index first, Index count) {
    if (!map || count <= 0) return;
    const Index lines = map.narrow ? ceil_div(count, 2 * kLineFloats) : ceil_div(count, kLineFloats);
    regions_[count_++] = {static_cast<const float*>(address(map + first)), ceil_div(lines, steps_)};
  }

  INLINED void step() {
    for (int i = 0; i < count_; i++) {
      const float* next = regions_[i].next;
      for (Index line = regions_[i].lines_per_step; line > 0; line--, next += kLineFloats) prefetch(next);
      regions_[i].next = next;
    }
  }

 private:
  struct Region {
    const float* next;
    Index lines_per_step;
  };

  Index steps_;
  int count_ = 0;
  Region regions_[10];  // as many as epipolar attention adds, which is the most
};

}  // namespace stereosr::INSTRUCTION_SET
