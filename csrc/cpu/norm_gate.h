// LayerNorm, 1x1 convolution, depthwise 3x3 and gate. A thread walks down a strip of columns, and keeps the last three
// rows of the wide hidden map in a ring that stays in cache.
#pragma once
#include "projection.h"
#include "stencil.h"

namespace stereosr::INSTRUCTION_SET {

class NormGateKernel {
 public:
  NormGateKernel(const Job& job, const NormGate& a)
      : job_(job),
        a_(a),
        gated_(a.gate != Gate::none),
        half_(gated_ ? a.hidden / 2 : a.hidden),
        stride_((gated_ ? 2 : 1) * padded(half_)),
        strip_width_(ceil_div(ceil_div(job.width, ceil_div(job.width, kWidestStrip)) + 2, kTile) * kTile - 2),
        strips_(ceil_div(job.width, strip_width_)),
        first_(job, {a.weight, a.bias, {}, job.channels, half_}),
        second_(job, {a.weight, a.bias, {}, job.channels, gated_ ? half_ : 1, gated_ ? half_ : 0}),
        first_filters_(a.depthwise_weight, a.depthwise_bias, 0, half_, 9),
        second_filters_(gated_ ? a.depthwise_weight : Parameter{}, a.depthwise_bias, half_, half_, 9) {}

  void run() const {
    const Index longest = (a_.depthwise_weight.left ? strip_width_ + 2 : run_length(job_.channels, a_.hidden)) + kTile;
    const Index inputs = longest * padded(job_.channels), row = longest * stride_;
    if (a_.depthwise_weight.left) {
      on_each_thread(job_, job_.batch * strips_ * job_.height, 1, inputs + 3 * row, [&](auto deal, Arena arena) {
        Ring ring{arena.base + inputs, row};
        fill(ring.data, 3 * row, 0);
        deal([&](Range tasks) {
          for (Index task = tasks.begin; task < tasks.end; task++) filter_row(task, arena.base, ring);
        });
      });
    } else {
      on_each_thread(job_, pixel_count(job_), run_grain(job_, longest - kTile), inputs + row,
                     [&](auto deal, Arena arena) {
                       float* hidden = arena.base + inputs;
                       fill(hidden, row, 0);
                       deal([&](Range pixels) {
                         for_runs(job_, pixels, longest - kTile, [&](Range run, int view) {
                           project(run, view, arena.base, hidden, run.size(), 0);
                           finish_run<false>(run, view, {nullptr, hidden, nullptr});
                         });
                       });
                     });
    }
  }

 private:
  static constexpr int kTile = kRegisters == 32 ? 8 : 4;
  static constexpr Index kWidestStrip = 190;
  using Tile = Vec[kTile];

  // The hidden rows above, at and below an output row. For a filter, each starts one pixel to the left of the run.
  struct Rows {
    const float *above, *middle, *below;
  };

  // The hidden rows around the last output row of a thread.
  struct Ring {
    float* data;
    Index row_floats;
    Index next_task = -1;

    float* slot(Index y) const { return data + (y + 1) % 3 * row_floats; }
  };

  // Meanwhile it fetches the input `next` pixels on, and the output that is written after it, `behind` pixels back.
  void project(Range pixels, int view, float* scratch, float* hidden, Index next, Index behind) const {
    const Index longest = run_length(job_.channels, a_.hidden), out_channels = a_.grad_out ? a_.hidden : half_;
    for (Index done = 0; done < pixels.size(); done += longest) {
      const Range run{pixels.begin + done, min(pixels.begin + done + longest, pixels.end)};
      Lookahead ahead(tile_count(run.size(), half_) * (gated_ ? 2 : 1));
      expect_source(ahead, job_, a_.source, run.begin + next, run.size());
      ahead.add(a_.out, (run.begin - behind) * out_channels, run.size() * out_channels);
      ahead.add(a_.projected, (run.begin - behind) * a_.hidden, run.size() * a_.hidden);
      ahead.add(a_.grad_out, (run.begin - behind) * half_, run.size() * half_);
      const Left x = read_source(job_, a_.source, run, view, scratch);
      first_.apply(x, run.size(), view, Into{hidden + done * stride_, stride_}, &ahead);
      if (gated_) second_.apply(x, run.size(), view, Into{hidden + done * stride_ + padded(half_), stride_}, &ahead);
    }
  }

  // One row of one strip. Tasks count down each strip in turn, so the next one needs only one new hidden row.
  void filter_row(Index task, float* scratch, Ring& ring) const {
    const Index width = job_.width, y = task % job_.height, image = task / job_.height / strips_;
    const Index left = task / job_.height % strips_ * strip_width_, right = min(left + strip_width_, width);
    const Index from = max(left - 1, 0), to = min(right + 1, width);
    const int view = view_of_image(job_, image);
    for (Index row = y > 0 && task == ring.next_task ? y + 1 : y - 1; row <= y + 1; row++) {
      // Outside the image the hidden map is zero, not the projection's bias.
      float* hidden = ring.slot(row);
      if (row < 0 || row >= job_.height) {
        fill(hidden, (right - left + 2) * stride_, 0);
      } else {
        const Index start = (image * job_.height + row) * width;
        fill(hidden, stride_, 0);
        fill(hidden + (right - left + 1) * stride_, stride_, 0);
        project({start + from, start + to}, view, scratch, hidden + (from - left + 1) * stride_, width, width);
      }
    }
    ring.next_task = task + 1;
    const Index start = (image * job_.height + y) * width;
    finish_run<true>({start + left, start + right}, view, {ring.slot(y - 1), ring.slot(y), ring.slot(y + 1)});
    if (a_.projected) keep_projected({start + left, start + right}, ring.slot(y) + stride_);
  }

  [[gnu::noinline]] void keep_projected(Range run, const float* hidden) const {
    with_type(a_.projected + run.begin * a_.hidden, [&](auto* target) INLINED {
      // Each half of a pixel is a padded row.
      unpad_rows(target, half_, hidden, run.size() * (gated_ ? 2 : 1), half_);
    });
  }

  template <bool Filtered>
  static INLINED void read_tile(Tile& tile, Rows rows, Index offset, Index stride, const float* taps) {
    if constexpr (Filtered) {
      UNROLL for (int i = 0; i < kTile; i++) tile[i] = load(taps + 9 * kLanes);
      add_taps<3>(tile, taps, Cursor{rows.above + offset, stride});
      add_taps<3>(tile, taps + 3 * kLanes, Cursor{rows.middle + offset, stride});
      add_taps<3>(tile, taps + 6 * kLanes, Cursor{rows.below + offset, stride});
    } else {
      Cursor input{rows.middle + offset, stride};
      UNROLL for (int i = 0; i < kTile; i++) tile[i] = input.next();
    }
  }

  template <bool Filtered>
  void finish_run(Range run, int view, Rows rows) const {
    if constexpr (Filtered) {
      if (a_.gate == Gate::none) return finish_run<Filtered, Gate::none, false>(run, view, rows);
    }
    if (a_.gate == Gate::simple && a_.grad_out) return finish_run<Filtered, Gate::simple, true>(run, view, rows);
    if (a_.gate == Gate::simple) return finish_run<Filtered, Gate::simple, false>(run, view, rows);
    if (a_.grad_out) return finish_run<Filtered, Gate::gelu, true>(run, view, rows);
    finish_run<Filtered, Gate::gelu, false>(run, view, rows);
  }

  template <bool Filtered, Gate Kind, bool Backward>
  [[gnu::noinline]] void finish_run(Range run, int view, Rows rows) const {
    const Index half = half_, stride = stride_, out_stride = Backward ? 2 * half : half;
    const Map outs = a_.out, grads = a_.grad_out;
    for (Index pixel = run.begin; pixel < run.end; pixel += kTile) {
      const Index count = run.end - pixel;
      for_vectors(half, [&](Index c, auto lanes) INLINED {
        const Index offset = (pixel - run.begin) * stride + c;
        Tile a, b;
        read_tile<Filtered>(a, rows, offset, stride, first_filters_.at(view, c));
        if constexpr (Kind != Gate::none) {
          read_tile<Filtered>(b, rows, offset + padded(half), stride, second_filters_.at(view, c));
        }
        const Map out = outs + (pixel * out_stride + c);
        UNROLL for (int i = 0; i < kTile; i++) {
          if (i >= count) break;
          const Vec activated = Kind == Gate::gelu ? gelu(a[i]) : a[i];
          if constexpr (Backward) {
            const Vec grad_out = load(grads + ((pixel + i) * half + c), lanes);
            store(out + i * out_stride, Kind == Gate::gelu ? grad_out * b[i] * gelu_slope(a[i]) : grad_out * b[i],
                  lanes);
            store(out + i * out_stride + half, grad_out * activated, lanes);
          } else if constexpr (Kind == Gate::none) {
            store(out + i * out_stride, activated, lanes);
          } else {
            store(out + i * out_stride, activated * b[i], lanes);
          }
        }
      });
    }
  }

  const Job& job_;
  const NormGate& a_;
  bool gated_;
  Index half_, stride_, strip_width_, strips_;
  Projection first_, second_;
  Filters first_filters_, second_filters_;
};

inline void norm_gate(const Job& job, const NormGate& a) { NormGateKernel(job, a).run(); }

}  // namespace stereosr::INSTRUCTION_SET
