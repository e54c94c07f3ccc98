// The two operands of a 1x1 convolution, as every kernel that contains one prepares them.
#pragma once
#include "gemm.h"
#include "norm.h"
#include "parallel.h"

namespace stereosr::INSTRUCTION_SET {

// Calls body(offset, channel, lanes, gain + pooled_gain) for each vector of a run of pixels.
template <class Body>
INLINE void for_gains(const Job& job, const Source& source, Range pixels, Body body) {
  const Index channels = job.channels, width = job.width;
  const Index boxes_down = source.pooled_height, boxes_across = source.pooled_width;
  const float* gain = source.gain;
  for (Index pixel = pixels.begin; pixel < pixels.end;) {
    const Index row = pixel / width, row_end = min((row + 1) * width, pixels.end);
    const float* boxes = source.pooled_gain;
    if (boxes) {
      const Index box_row = clamp(row % job.height - (job.height - boxes_down) / 2, 0, boxes_down - 1);
      boxes += (row / job.height * boxes_down + box_row) * boxes_across * channels;
    }
    for (const Index centre = row * width + (width - boxes_across) / 2; pixel < row_end; pixel++) {
      const float* box = boxes ? boxes + clamp(pixel - centre, 0, boxes_across - 1) * channels : nullptr;
      for_vectors(channels, [&](Index c, auto lanes) INLINED {
        const Vec own = gain ? load(gain + pixel * channels + c, lanes) : Vec{};
        body(pixel, c, lanes, box ? own + load(box + c, lanes) : own);
      });
    }
  }
}

// The source's values for a run of pixels: in place if they need no work, else in `scratch`, with padded rows.
inline Left read_source(const Job& job, const Source& source, Range pixels, int view, float* scratch) {
  const Index channels = job.channels, stride = padded(channels);
  const float* x = source.x;
  if (source.norm.weight.left) {
    normalise(scratch, stride, x + pixels.begin * channels, pixels.size(), channels, source.norm, view);
  } else if (source.gain || source.pooled_gain) {
    for_gains(job, source, pixels, [=](Index pixel, Index c, auto lanes, Vec gain) INLINED {
      store(scratch + (pixel - pixels.begin) * stride + c, load(x + pixel * channels + c, lanes) * gain);
    });
  } else {
    return by_rows(x + pixels.begin * channels, channels);
  }
  return by_rows(scratch, stride);
}

// Notes the source's maps for a run of pixels as needed soon.
INLINE void expect_source(Lookahead& ahead, const Job& job, const Source& source, Index first, Index pixels) {
  ahead.add(source.x, first * job.channels, pixels * job.channels);
  ahead.add(source.gain, first * job.channels, pixels * job.channels);
}

// Weights in panels and a padded bias, for each view, with the scale folded in. Packing anew on each call costs little,
// and cannot go stale.
class Projection {
 public:
  struct Layer {
    Parameter weight, bias, scale;
    Index inputs, outputs;
    Index first_output = 0;
    bool transposed = false;
  };

  Projection(const Job& job, const Layer& layer)
      : layer_(layer),
        views_(differs(layer.weight) || differs(layer.bias) || differs(layer.scale) ? 2 : 1),
        floats_(Panels::floats(layer.outputs, layer.inputs) + padded(layer.outputs)),
        memory_(views_ * floats_) {
    const Index vectors = ceil_div(layer.outputs, kLanes);
    Job packing = job;
    if (floats_ < kWorthSharing) packing.threads = 1;
    parallel_for(packing, views_ * vectors, 0,
                 [&](Index task, Arena) { pack(task / vectors, task % vectors * kLanes); });
  }

  // Calls finish(pixel, output, vector) with bias + x weight.
  template <class Finish>
  INLINED void apply(Left x, Index pixels, int view, Finish finish, Lookahead* ahead = nullptr) const {
    multiply(x, pixels, panels(view), layer_.inputs, From{bias(view), 0}, finish, ahead);
  }

 private:
  static constexpr Index kWorthSharing = 16384;

  float* bias(int view) const { return memory_.data + (views_ == 2 ? view : 0) * floats_; }
  Panels panels(int view) const { return {bias(view) + padded(layer_.outputs), layer_.outputs, layer_.inputs}; }

  void pack(int view, Index column) const {
    const Part lanes = lanes_at(column, layer_.outputs);
    const float *weight = of_view(layer_.weight, view), *scale = of_view(layer_.scale, view);
    const float* offsets = of_view(layer_.bias, view);
    const Panels target = panels(view);
    Vec factor = splat(1);
    if (layer_.transposed) {
      float* start = target.at(column);
      for (Index k = 0, step = target.width(); k < layer_.inputs; k++) {
        store(start + k * step, load(weight + k * layer_.outputs + column, lanes) * (scale ? scale[k] : 1));
      }
    } else {
      if (scale) factor = load(scale + layer_.first_output + column, lanes);
      target.pack_transposed(column, weight + layer_.first_output * layer_.inputs, layer_.inputs, factor);
    }
    store(bias(view) + column, offsets ? load(offsets + layer_.first_output + column, lanes) * factor : Vec{});
  }

  Layer layer_;
  Index views_, floats_;
  Buffer memory_;
};

// Finishes a product into a map whose rows are not padded, adding a residual if there is one.
struct IntoMap {
  float* out;
  const float* residual;
  Index channels;

  IntoMap(float* map, const float* residual_map, Index first_pixel, Index channels)
      : out(map + first_pixel * channels),
        residual(residual_map ? residual_map + first_pixel * channels : nullptr),
        channels(channels) {}

  INLINED void operator()(Index pixel, Index c, Vec v) const {
    const Index at = pixel * channels + c;
    const auto write = [&](auto lanes)
                           INLINED { store(out + at, residual ? v + load(residual + at, lanes) : v, lanes); };
    if (c + kLanes <= channels) [[likely]] {
      write(Whole{});
    } else {
      write(Part{channels - c});
    }
  }
};

// Pixels to project at once: few while the weights fit in L1, else enough to repay streaming them in.
INLINE Index run_length(Index inputs, Index outputs) { return inputs * outputs <= 8192 ? 48 : 96; }

// Whole runs for each thread, unless that would leave some threads with none.
INLINE Index run_grain(const Job& job, Index longest) {
  return min(longest, ceil_div(pixel_count(job), 8 * job.threads) * 8);
}

}  // namespace stereosr::INSTRUCTION_SET
