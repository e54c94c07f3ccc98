// Box means by running sums, first down the columns and then along each row.
#pragma once
#include "parallel.h"

namespace stereosr::INSTRUCTION_SET {

inline void box_mean(const Job& job, const BoxMean& a) {
  // Sums start afresh in each band, which bounds their drift and gives threads separate work.
  const Index box_height = job.height - a.out_height + 1, box_width = job.width - a.out_width + 1;
  const Index band_height = max(2 * box_height, 32), bands = ceil_div(a.out_height, band_height);
  const Index vectors = ceil_div(job.channels, kLanes), slices = min(vectors, ceil_div(job.threads, job.batch * bands));
  const Index channels = job.channels, width = job.width, stride = ceil_div(vectors, slices) * kLanes;
  const float share = 1.0f / (box_height * box_width);

  parallel_for(job, job.batch * bands * slices, width * stride, [&](Index task, Arena arena) {
    const Index image = task / slices / bands;
    const Range rows = piece(a.out_height, bands, task / slices % bands), slice = piece(vectors, slices, task % slices);
    const Index first = slice.begin * kLanes, count = min(slice.end * kLanes, channels) - first;
    float* columns = arena.base;
    const auto add_row = [&](Index y, Index leaving_y) INLINED {
      with_type(a.x + ((image * job.height + y) * width * channels + first), [&](const auto* entering) INLINED {
        const auto* leaving = leaving_y < 0 ? nullptr : entering - box_height * width * channels;
        for (Index x = 0; x < width; x++) {
          for_vectors(count, [&](Index c, auto lanes) INLINED {
            const Vec value = load(entering + x * channels + c, lanes);
            accumulate(columns + x * stride + c, leaving ? value - load(leaving + x * channels + c, lanes) : value);
          });
        }
      });
    };

    fill(columns, width * stride, 0);
    for (Index y = rows.begin; y < rows.begin + box_height - 1; y++) add_row(y, -1);
    for (Index y = rows.begin; y < rows.end; y++) {
      add_row(y + box_height - 1, y == rows.begin ? -1 : y - 1);
      const Map out = a.out + (image * a.out_height + y) * a.out_width * channels + first;
      for_vectors(count, [&, out_width = a.out_width](Index c, auto lanes) INLINED {
        Vec sum{};
        for (Index x = 0; x < box_width; x++) sum += load(columns + x * stride + c);
        store(out + c, sum * share, lanes);
        for (Index x = 1; x < out_width; x++) {
          sum += load(columns + (x + box_width - 1) * stride + c) - load(columns + (x - 1) * stride + c);
          store(out + x * channels + c, sum * share, lanes);
        }
      });
    }
  });
}

}  // namespace stereosr::INSTRUCTION_SET
