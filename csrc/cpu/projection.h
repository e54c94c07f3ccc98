// The two operands of a 1x1 convolution, as every kernel that contains one prepares them.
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
    return as_paired_left(scratch, source.x + pixels.begin * channels, pixels.size(), channels);
  }
  pair_across(scratch, padded(channels), pixels.size(), channels);
  return by_rows(scratch, padded(channels));
}

// Notes the source's maps for a run of pixels as needed soon.
INLINE void expect_source(Lookahead& ahead, const Job& job, const Source& source, Index first, Index pixels) {
  ahead.add(source.x, first * job.channels, pixels * job.channels);
  ahead.add(source.gain, first * job.channels, pixels * job.channels);
}

// Finishes a product into a float32 map whose rows are not padded, adding a residual if there is one.
struct IntoMap {
  float* out;
  const float* residual;
  Index channels;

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
    multiply<kPaired>(x, pixels, panels(view), layer_.inputs, From{bias(view), 0}, finish, ahead);
  }

  // Writes residual + bias + x weight to a run of a map. Narrow maps go by way of padded rows in `scratch`, which keeps
  // their conversions out of the product's registers.
  void write(Left x, Range run, int view, Map out, Map residual, float* scratch, Lookahead* ahead = nullptr) const {
    const Index channels = layer_.outputs, stride = padded(channels), start = run.begin * channels;
    if (!out.narrow && !residual.narrow) {
      const IntoMap finish{elements<float>(out + start), elements<float>(residual + start), channels};
      return apply(x, run.size(), view, finish, ahead);
    }
    apply(x, run.size(), view, Into{scratch, stride}, ahead);
    with_type(out + start, [=](auto* target) {
      for (Index pixel = 0; pixel < run.size(); pixel++) {
        for_vectors(channels, [=](Index c, auto lanes) INLINED {
          const Vec v = load(scratch + pixel * stride + c);
          const Index at = pixel * channels + c;
          store(target + at, residual ? v + load(residual + (start + at), lanes) : v, lanes);
        });
      }
    });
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
    target.pair(column);
    store(bias(view) + column, offsets ? load(offsets + layer_.first_output + column, lanes) * factor : Vec{});
  }

  Layer layer_;
  Index views_, floats_;
  Buffer memory_;
};

// Pixels to project at once: few while the weights fit in L1, else enough to repay streaming them in.
INLINE Index run_length(Index inputs, Index outputs) { return inputs * outputs <= 8192 ? 48 : 96; }

// Whole runs for each thread, unless that would leave some threads with none.
INLINE Index run_grain(const Job& job, Index longest) {
  return min(longest, ceil_div(pixel_count(job), 8 * job.threads) * 8);
}

}  // namespace stereosr::INSTRUCTION_SET
