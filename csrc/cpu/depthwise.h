// The depthwise convolution, and the gradients of its filters.
#pragma once
#include "sub_grids.h"

namespace stereosr::INSTRUCTION_SET {

class Convolver {
 public:
  Convolver(const Job& job, const Depthwise& a, Arena& arena, const Filters* filters)
      : a_(a), filters_(*filters), ring_(job, a.stencil, a.x, arena) {}

  void run(Index task) {
    with_type(a_.out, [&](auto* out) {
      ring_.for_tiles(task, a_.out, [&](const StencilTile& tile, int view) INLINED {
        convolve(tile, filters_.at(view, tile.channel), a_.stencil.rows * a_.stencil.columns, out);
      });
    });
  }

 private:
  [[gnu::noinline]] static void convolve(const StencilTile& tile, const float* taps, Index count, auto* out) {
    Vec sums[kStencilTile];
    UNROLL for (int i = 0; i < kStencilTile; i++) sums[i] = load(taps + count * kLanes);
    tile.for_tap_runs([&]<int Taps>(Index tap, Line input)
                          INLINED { add_taps<Taps>(sums, taps + tap * kLanes, input); });
    tile.for_pixels([&](int i, Index at, auto lanes) INLINED { store(out + at, sums[i], lanes); });
  }

  const Depthwise& a_;
  const Filters& filters_;
  SubGridRing ring_;
};

inline void depthwise_conv2d(const Job& job, const Depthwise& a) {
  const Filters filters(a.weight, a.bias, 0, job.channels, a.stencil.rows * a.stencil.columns, a.flipped);
  run_workers<Convolver>(job, a, Strips(job, a.stencil).tasks(job), &filters);
}

// Its sums have one padded row of channels for each tap, then one for the bias.
class Correlator {
 public:
  Correlator(const Job& job, const DepthwiseWeightGradients& a, Arena& arena)
      : job_(job),
        a_(a),
        taps_(a.stencil.rows * a.stencil.columns),
        stride_(padded(job.channels)),
        sums_(arena.take((taps_ + 1) * stride_)),
        ring_(job, a.stencil, a.x, arena) {}

  void run(Index partial) {
    fill(sums_, (taps_ + 1) * stride_, 0);
    const Range tasks = items_of_partial(a_.partials, Strips(job_, a_.stencil).tasks(job_), partial);
    with_type(a_.grad_out, [&](const auto* grad_out) {
      for (Index task = tasks.begin; task < tasks.end; task++) {
        ring_.for_tiles(task, a_.grad_out, [&](const StencilTile& tile, int) INLINED { correlate(tile, grad_out); });
      }
    });
    unpad_rows(a_.sums + partial * (taps_ + 1) * job_.channels, job_.channels, sums_, taps_ + 1, job_.channels);
  }

 private:
  [[gnu::noinline]] void correlate(const StencilTile& tile, const auto* grad_out) const {
    const Index stride = stride_;
    float* sums = sums_ + tile.channel;
    Vec grads[kStencilTile] = {}, total{};
    tile.for_pixels([&](int i, Index at, auto lanes) INLINED { total += grads[i] = load(grad_out + at, lanes); });
    accumulate(sums + taps_ * stride, total);
    tile.for_tap_runs([&]<int Taps>(Index tap, Line input) INLINED {
      Vec products[Taps] = {};
      slide<kStencilTile, Taps>(input, [&](int i, int k, Vec value) INLINED { products[k] += grads[i] * value; });
      UNROLL for (int k = 0; k < Taps; k++) accumulate(sums + (tap + k) * stride, products[k]);
    });
  }

  const Job& job_;
  const DepthwiseWeightGradients& a_;
  Index taps_, stride_;
  float* sums_;
  SubGridRing ring_;
};

inline void depthwise_conv2d_weight_gradients(const Job& job, const DepthwiseWeightGradients& a) {
  run_workers<Correlator>(job, a, a.partials.views * a.partials.parts);
}

}  // namespace stereosr::INSTRUCTION_SET
