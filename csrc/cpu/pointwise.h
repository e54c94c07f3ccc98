// The 1x1 convolution and the pieces of its backward pass.
#pragma once
#include "projection.h"

namespace stereosr::INSTRUCTION_SET {

inline void pointwise(const Job& job, const Pointwise& a) {
  const Projection projection(job, {a.weight, a.bias, a.scale, job.channels, a.outputs, 0, a.transposed});
  const Index longest = run_length(job.channels, a.outputs);
  parallel_ranges(
      job, pixel_count(job), run_grain(job, longest), longest * padded(job.channels), [&](Range pixels, Arena arena) {
        for_runs(job, pixels, longest, [&](Range run, int view) {
          const IntoMap finish(a.out, a.residual, run.begin, a.outputs);
          Lookahead ahead(tile_count(run.size(), a.outputs));
          expect_source(ahead, job, a.source, run.end, run.size());
          ahead.add(a.residual, run.end * a.outputs, run.size() * a.outputs);
          ahead.add(a.out, run.end * a.outputs, run.size() * a.outputs);
          projection.apply(read_source(job, a.source, run, view, arena.base), run.size(), view, finish, &ahead);
        });
      });
}

inline void pointwise_weight_gradients(const Job& job, const PointwiseWeightGradients& a) {
  constexpr Index kRun = 96, kOutputsPerTask = 576;
  const Index channels = job.channels, stride = padded(channels);
  const Index blocks = ceil_div(a.outputs, kOutputsPerTask), block_size = ceil_div(a.outputs, blocks);
  const Index scratch = (kRun + block_size) * stride + padded(block_size);
  parallel_for(job, a.partials.views * a.partials.parts * blocks, scratch, [&](Index task, Arena arena) {
    const Index partial = task / blocks;
    const Range outputs = piece(a.outputs, blocks, task % blocks);
    float *inputs = arena.base, *products = inputs + kRun * stride, *sums = products + block_size * stride;
    fill(arena.base, scratch, 0);
    for_runs(job, items_of_partial(a.partials, pixel_count(job), partial), kRun, [&](Range run, int view) {
      const Left x = read_source(job, a.source, run, view, inputs);
      const Right right =
          x.data == inputs ? Right{inputs, channels, stride} : readable(inputs, x.data, run.size(), channels);
      const float* grad = a.grad + run.begin * a.outputs + outputs.begin;
      for_vectors(outputs.size(), [&](Index o, auto lanes) INLINED {
        Vec sum{};
        for (Index p = 0; p < run.size(); p++) sum += load(grad + p * a.outputs + o, lanes);
        accumulate(sums + o, sum);
      });
      Lookahead ahead(tile_count(outputs.size(), channels));
      expect_source(ahead, job, a.source, run.end, run.size());
      if (blocks == 1) ahead.add(a.grad, run.end * a.outputs, run.size() * a.outputs);
      multiply_add(by_columns(grad, a.outputs), outputs.size(), right, run.size(), products, stride, &ahead);
    });
    const Index first = partial * a.outputs + outputs.begin;
    unpad_rows(a.products + first * channels, channels, products, outputs.size(), channels);
    unpad_rows(a.sums + first, 0, sums, 1, outputs.size());
  });
}

inline void gain_gradients(const Job& job, const GainGradients& a) {
  parallel_ranges(job, pixel_count(job), 64, 0, [&](Range pixels, Arena) {
    for_gains(job, a.source, pixels, [a, channels = job.channels](Index pixel, Index c, auto lanes, Vec gain) INLINED {
      const Index at = pixel * channels + c;
      const Vec grad = load(a.grad + at, lanes);
      store(a.x_grad + at, grad * gain, lanes);
      store(a.gain_grad + at, grad * load(a.source.x + at, lanes), lanes);
    });
  });
}

}  // namespace stereosr::INSTRUCTION_SET
