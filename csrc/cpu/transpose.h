// Between channels-first and channels-last, several times as fast as torch's strided copy.
#pragma once
#include "parallel.h"

namespace stereosr::INSTRUCTION_SET {

inline void transpose_map(const Job& job, const Transpose& a) {
  constexpr Index kRun = 128;
  const Index pixels = job.height * job.width, channels = job.channels, runs = ceil_div(pixels, kRun);
  const Index in_stride = a.to_channels_last ? pixels : channels, out_stride = a.to_channels_last ? channels : pixels;
  parallel_for(job, job.batch * runs, 0, [&](Index task, Arena) {
    const Index image = task / runs * pixels * channels, first = task % runs * kRun;
    for (Index c = 0; c < channels; c += kLanes) {
      for (Index p = first; p < min(first + kRun, pixels); p += kLanes) {
        const Index row = a.to_channels_last ? c : p, column = a.to_channels_last ? p : c;
        const Part rows = lanes_at(row, out_stride);
        float* target = a.out + image + column * out_stride + row;
        transpose_block(a.x + image + row * in_stride + column, in_stride, rows, lanes_at(column, in_stride),
                        [=](int i, Vec v) INLINED { store(target + i * out_stride, v, rows); });
      }
    }
  });
}

}  // namespace stereosr::INSTRUCTION_SET
