// A 1x1 convolution's input f(x): a map, after its norm or its gains.
#pragma once
#include "norm.h"
#include "operands.h"
#include "parallel.h"

namespace stereosr::INSTRUCTION_SET {

// Calls body(pixel, channel, lanes, gain + pooled_gain) for each vector of a run of pixels.
template <class Body>
INLINE void for_gains(const Job& job, const Source& source, Range pixels, Body body) {
  const Index channels = job.channels, width = job.width;
  const Index boxes_down = source.pooled_height, boxes_across = source.pooled_width;
  const Map gain = source.gain;
  for (Index pixel = pixels.begin; pixel < pixels.end;) {
    const Index row = pixel / width, row_end = min((row + 1) * width, pixels.end);
    Map boxes = source.pooled_gain;
    if (boxes) {
      const Index box_row = clamp(row % job.height - (job.height - boxes_down) / 2, 0, boxes_down - 1);
      boxes = boxes + (row / job.height * boxes_down + box_row) * boxes_across * channels;
    }
    for (const Index centre = row * width + (width - boxes_across) / 2; pixel < row_end; pixel++) {
      const Map box = boxes + clamp(pixel - centre, 0, boxes_across - 1) * channels;
      for_vectors(channels, [&](Index c, auto lanes) INLINED {
        const Vec own = gain ? load(gain + pixel * channels + c, lanes) : Vec{};
        body(pixel, c, lanes, box ? own + load(box + c, lanes) : own);
      });
    }
  }
}

// Writes the source's values for a run of pixels to `scratch`, with padded rows, unless they are the map's own.
inline bool compute_source(const Job& job, const Source& source, Range pixels, int view, float* scratch) {
  if (!source.norm.weight.left && !source.gain && !source.pooled_gain) return false;
  const Index channels = job.channels, stride = padded(channels);
  with_type(source.x, [&](const auto* x) {
    if (source.norm.weight.left) {
      normalise(scratch, stride, x + pixels.begin * channels, pixels.size(), channels, source.norm, view);
    } else {
      for_gains(job, source, pixels, [=](Index pixel, Index c, auto lanes, Vec gain) INLINED {
        store(scratch + (pixel - pixels.begin) * stride + c, load(x + pixel * channels + c, lanes) * gain);
      });
    }
  });
  return true;
}

// The source's values for a run of pixels, as a projection takes them.
inline Left read_source(const Job& job, const Source& source, Range pixels, int view, float* scratch) {
  const Index channels = job.channels;
  if (!compute_source(job, source, pixels, view, scratch)) {
    return as_bf16x2_left(scratch, source.x + pixels.begin * channels, pixels.size(), channels);
  }
  to_bf16x2_across(scratch, padded(channels), pixels.size(), channels);
  return by_rows(scratch, padded(channels));
}

// Notes the source's maps for a run of pixels as needed soon.
INLINE void expect_source(Lookahead& ahead, const Job& job, const Source& source, Index first, Index pixels) {
  ahead.add(source.x, first * job.channels, pixels * job.channels);
  ahead.add(source.gain, first * job.channels, pixels * job.channels);
}

}  // namespace stereosr::INSTRUCTION_SET
