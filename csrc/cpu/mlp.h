// LayerNorm, 1x1 convolution, GELU and 1x1 convolution, on runs of pixels whose hidden values stay in cache.
#pragma once
#include "projection.h"

namespace stereosr::INSTRUCTION_SET {

inline void norm_mlp(const Job& job, const NormMlp& a) {
  const Index channels = job.channels, stride = padded(a.hidden), longest = run_length(channels, a.hidden);
  const Projection expansion(job, {a.weight, a.bias, {}, channels, a.hidden});
  const Projection contraction(job, {a.out_weight, a.out_bias, {}, a.hidden, channels});
  const Index scratch = longest * (stride + padded(channels));
  parallel_ranges(job, pixel_count(job), run_grain(job, longest), scratch, [&](Range pixels, Arena arena) {
    float *hidden = arena.base, *rows = hidden + longest * stride;
    for_runs(job, pixels, longest, [&](Range run, int view) {
      Lookahead ahead(tile_count(run.size(), a.hidden));
      expect_source(ahead, job, a.source, run.end, run.size());
      ahead.add(a.out, run.begin * channels, run.size() * channels);
      expansion.apply(read_source(job, a.source, run, view, rows), run.size(), view, Into{hidden, stride}, &ahead);
      for (Index i = 0; i < run.size() * stride; i += kLanes) store(hidden + i, gelu(load(hidden + i)));
      to_bf16x2_across(hidden, stride, run.size(), a.hidden);
      contraction.write(by_rows(hidden, stride), run, view, a.out, a.residual, rows);
    });
  });
}

inline void gelu_gradients(const Job& job, const GeluGradients& a) {
  parallel_ranges(job, pixel_count(job) * job.channels, 4096, 0, [&](Range values, Arena) {
    with_type(a.x + values.begin, [&]<class Element>(Element* x) {
      Element* grad_out = elements<Element>(a.grad_out + values.begin);
      for_vectors(values.size(), [=](Index i, auto lanes) INLINED {
        const Vec value = load(x + i, lanes), activated = gelu(value), slope = gelu_slope(value);
        store(x + i, activated, lanes);
        store(grad_out + i, load(grad_out + i, lanes) * slope, lanes);
      });
    });
  });
}

}  // namespace stereosr::INSTRUCTION_SET
