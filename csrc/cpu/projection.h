// A 1x1 convolution's packed weights and its product, for every kernel that contains one.
#pragma once
#include "source.h"

namespace stereosr::INSTRUCTION_SET {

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
  INLINED void apply(Left x, Index pixels, int view, Finish finish, Lookahead* ahead) const {
    multiply<kBf16x2>(x, pixels, panels(view), layer_.inputs, From{bias(view), 0}, finish, ahead);
  }

  // Writes residual + multiplier * (bias + x weight) to a run of a map. Narrow maps and multipliers go by way of padded
  // rows in `scratch`, which keeps them out of the matmul's registers.
  void write(Left x, Range run, int view, Map out, Map residual, float* scratch, Lookahead* ahead = nullptr,
             Map multiplier = {}) const {
    const Index channels = layer_.outputs, stride = padded(channels), start = run.begin * channels;
    if (!out.narrow && !residual.narrow && !multiplier) {
      const IntoMap finish{elements<float>(out + start), elements<float>(residual + start), channels};
      return apply(x, run.size(), view, finish, ahead);
    }
    apply(x, run.size(), view, Into{scratch, stride}, ahead);
    with_type(out + start, [=](auto* target) {
      for (Index pixel = 0; pixel < run.size(); pixel++) {
        for_vectors(channels, [=](Index c, auto lanes) INLINED {
          const Index at = pixel * channels + c;
          Vec v = load(scratch + pixel * stride + c);
          if (multiplier) v *= load(multiplier + (start + at), lanes);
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
    target.to_bf16x2(column);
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
