// Software prefetching. Kernels read in bursts and then compute, which leaves the hardware's prefetcher idle just when
// memory has time to spare.
#pragma once
#include "simd.h"

namespace stereosr::INSTRUCTION_SET {

constexpr Index kLineFloats = 16;

// Into the second-level cache. Any address will do: a prefetch never faults.
INLINE void prefetch(const float* p) { __builtin_prefetch(p, 0, 2); }

// Regions that will be needed soon, fetched a little at each of a known number of steps.
class Lookahead {
 public:
  explicit Lookahead(Index steps = 1) : steps_(steps) {}

  void add(const float* map, Index first, Index floats) {
    if (map && floats > 0) regions_[count_++] = {map + first, ceil_div(ceil_div(floats, kLineFloats), steps_)};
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
  Region regions_[6];
};

}  // namespace stereosr::INSTRUCTION_SET
