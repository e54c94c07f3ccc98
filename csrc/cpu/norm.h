// LayerNorm over channels. Statistics are taken for a vector of pixels at a time, one pixel in each lane.
#pragma once
#include "functions.h"
#include "parallel.h"

namespace stereosr::INSTRUCTION_SET {

// Lane p sums term(p, channel, lanes) over the channels. Lanes past `pixels` repeat the last pixel.
template <class Term>
INLINE Vec sum_channels(Index pixels, Index channels, Term term) {
  Square sums = {};
  for_vectors(channels, [&](Index c, auto lanes) INLINED {
    UNROLL for (int p = 0; p < kLanes; p++) sums[p] += term(min(p, pixels - 1), c, lanes);
  });
  return sum_each(sums);
}

struct Moments {
  alignas(Vec) float mean[kLanes], inverse_deviation[kLanes];

  INLINED Moments(const auto* x, Index pixels, Index channels, float eps) {
    const float share = 1.0f / channels;
    const auto value = [&](Index p, Index c, auto lanes) INLINED { return load(x + p * channels + c, lanes); };
    store(mean, share * sum_channels(pixels, channels, value));
    const auto square = [&](Index p, Index c, auto lanes) INLINED {
      const Vec centred = keep(value(p, c, lanes) - mean[p], lanes);
      return centred * centred;
    };
    store(inverse_deviation, inverse_sqrt(share * sum_channels(pixels, channels, square) + eps));
  }

  INLINED Vec standardise(Index pixel, Vec x) const { return (x - mean[pixel]) * inverse_deviation[pixel]; }
};

// Calls body(first, count) for groups of pixels, with a constant count for the full ones.
template <class Body>
INLINE void for_pixel_groups(Index pixels, Body body) {
  Index first = 0;
  for (; first + kLanes <= pixels; first += kLanes) body(first, kLanes);
  if (first < pixels) body(first, pixels - first);
}

[[gnu::noinline]] void normalise(auto* out, Index out_stride, const auto* x, Index pixels, Index channels,
                                 const Norm& norm, int view) {
  const float *weight = of_view(norm.weight, view), *bias = of_view(norm.bias, view);
  for_pixel_groups(pixels, [&](Index first, Index count) INLINED {
    const auto* in = x + first * channels;
    const Moments moments(in, count, channels, norm.eps);
    for_vectors(channels, [&](Index c, auto lanes) INLINED {
      const Vec gain = load(weight + c, lanes), shift = load(bias + c, lanes);
      for (Index p = 0; p < count; p++) {
        const Vec standard = moments.standardise(p, load(in + p * channels + c, lanes));
        store(out + (first + p) * out_stride + c, standard * gain + shift, lanes);
      }
    });
  });
}

inline void layer_norm2d(const Job& job, const LayerNorm& a) {
  const Index channels = job.channels;
  parallel_ranges(job, pixel_count(job), 4 * kLanes, 0, [&](Range pixels, Arena) {
    for_runs(job, pixels, pixels.size(), [&](Range run, int view) {
      with_type(a.x + run.begin * channels, [&](const auto* x) {
        with_type(a.out + run.begin * channels,
                  [&](auto* out) { normalise(out, channels, x, run.size(), channels, a.norm, view); });
      });
    });
  });
}

// The input and its gradient share an element type.
template <class Element>
void differentiate_norm(const Job& job, const LayerNormGradients& a, const Element* inputs, const auto* grads) {
  const Index channels = job.channels;
  parallel_for(job, a.partials.views * a.partials.parts, 2 * padded(channels), [&](Index task, Arena arena) {
    const Range pixels = items_of_partial(a.partials, pixel_count(job), task);
    const float* weight = of_view(a.norm.weight, task / a.partials.parts);
    float *weight_sums = arena.base, *bias_sums = arena.base + padded(channels);
    fill(weight_sums, 2 * padded(channels), 0);
    for_pixel_groups(pixels.size(), [&](Index first, Index count) INLINED {
      const Index start = (pixels.begin + first) * channels;
      const Element* x = inputs + start;
      const auto* grad_out = grads + start;
      Element* x_grad = elements<Element>(a.x_grad) + start;
      const Moments moments(x, count, channels, a.norm.eps);
      const auto standard = [&](Index p, Index c, auto lanes)
                                INLINED { return moments.standardise(p, load(x + p * channels + c, lanes)); };
      const auto weighted = [&](Index p, Index c, auto lanes)
                                INLINED { return load(grad_out + p * channels + c, lanes) * load(weight + c, lanes); };
      const auto product = [&](Index p, Index c, auto lanes)
                               INLINED { return weighted(p, c, lanes) * standard(p, c, lanes); };
      float mean[kLanes], correlation[kLanes];
      store(mean, sum_channels(count, channels, weighted) / float(channels));
      store(correlation, sum_channels(count, channels, product) / float(channels));
      for_vectors(channels, [&](Index c, auto lanes) INLINED {
        Vec weight_sum{}, bias_sum{};
        for (Index p = 0; p < count; p++) {
          const Vec dy = load(grad_out + p * channels + c, lanes), value = standard(p, c, lanes);
          const Vec centred = weighted(p, c, lanes) - mean[p] - value * correlation[p];
          store(x_grad + p * channels + c, centred * moments.inverse_deviation[p], lanes);
          weight_sum += dy * value;
          bias_sum += dy;
        }
        accumulate(weight_sums + c, weight_sum);
        accumulate(bias_sums + c, bias_sum);
      });
    });
    unpad_rows(a.sums + task * 2 * channels, channels, weight_sums, 2, channels);
  });
}

inline void layer_norm2d_gradients(const Job& job, const LayerNormGradients& a) {
  with_type(a.x, [&](const auto* x) {
    with_type(a.grad_out, [&](const auto* grad_out) { differentiate_norm(job, a, x, grad_out); });
  });
}

}  // namespace stereosr::INSTRUCTION_SET
