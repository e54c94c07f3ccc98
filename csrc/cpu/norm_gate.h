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
        strips_(ceil_div(job.width, kWidestStrip)),
        strip_width_(ceil_div(ceil_div(job.width, strips_) + 2, kTile) * kTile - 2),
        first_(job, {a.weight, a.bias, {}, job.channels, half_}),
        second_(job, {a.weight, a.bias, {}, job.channels, gated_ ? half_ : 1, gated_ ? half_ : 0}),
        first_filters_(a.depthwise_weight, a.depthwise_bias, 0, half_, 9),
        second_filters_(gated_ ? a.depthwise_weight : Parameter{}, a.depthwise_bias, half_, half_, 9) {}

  void run() const {
    const Index longest = (a_.depthwise_weight.left ? strip_width_ + 2 : run_length(job_.channels, a_.hidden)) + kTile;
    const Index inputs = longest * padded(job_.channels), row = longest * stride_;
    if (a_.depthwise_weight.left) {
      parallel_ranges(job_, job_.batch * job_.height, inputs + 3 * row, [&](Range rows, Arena arena) {
        fill(arena.base + inputs, 3 * row, 0);
        filter_rows(rows, arena.base, arena.base + inputs, row);
      });
    } else {
      parallel_ranges(job_, pixel_count(job_), inputs + row, [&](Range pixels, Arena arena) {
        fill(arena.base + inputs, row, 0);
        for_runs(job_, pixels, longest - kTile, [&](Range run, int view) {
          float* hidden = arena.base + inputs;
          project(run, view, arena.base, hidden);
          finish_run<false>(run, view, {nullptr, hidden, nullptr});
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

  void project(Range pixels, int view, float* scratch, float* hidden) const {
    const Index longest = run_length(job_.channels, a_.hidden);
    for (Index done = 0; done < pixels.size(); done += longest) {
      const Range run{pixels.begin + done, min(pixels.begin + done + longest, pixels.end)};
      const Left x = read_source(job_, a_.source, run, view, scratch);
      first_.apply(x, run.size(), view, Into{hidden + done * stride_, stride_});
      if (gated_) second_.apply(x, run.size(), view, Into{hidden + done * stride_ + padded(half_), stride_});
    }
  }

  void filter_rows(Range rows, float* scratch, float* ring, Index row_floats) const {
    for (Index first = rows.begin, end; first < rows.end; first = end) {
      const Index image = first / job_.height, top = image * job_.height, bottom = top + job_.height;
      const int view = view_of_image(job_, image);
      end = min(bottom, rows.end);
      const auto slot = [&](Index row) { return ring + (row + 1) % 3 * row_floats; };
      for (Index left = 0; left < job_.width; left += strip_width_) {
        const Index right = min(left + strip_width_, job_.width), from = max(left - 1, 0),
                    to = min(right + 1, job_.width);
        for (Index row = first - 1; row <= end; row++) {
          // Outside the image the hidden map is zero, not the projection's bias.
          float* hidden = slot(row);
          if (row < top || row >= bottom) {
            fill(hidden, (right - left + 2) * stride_, 0);
          } else {
            fill(hidden, stride_, 0);
            fill(hidden + (right - left + 1) * stride_, stride_, 0);
            project({row * job_.width + from, row * job_.width + to}, view, scratch,
                    hidden + (from - left + 1) * stride_);
          }
          if (row <= first) continue;
          const Index start = (row - 1) * job_.width;
          finish_run<true>({start + left, start + right}, view, {slot(row - 2), slot(row - 1), hidden});
        }
      }
    }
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
    if (a_.gate == Gate::none) return finish_run<Filtered, Gate::none, false>(run, view, rows);
    if (a_.gate == Gate::simple && a_.grad) return finish_run<Filtered, Gate::simple, true>(run, view, rows);
    if (a_.gate == Gate::simple) return finish_run<Filtered, Gate::simple, false>(run, view, rows);
    if (a_.grad) return finish_run<Filtered, Gate::gelu, true>(run, view, rows);
    finish_run<Filtered, Gate::gelu, false>(run, view, rows);
  }

  template <bool Filtered, Gate Kind, bool Backward>
  [[gnu::noinline]] void finish_run(Range run, int view, Rows rows) const {
    const Index half = half_, stride = stride_, out_stride = Backward ? 2 * half : half;
    for (Index pixel = run.begin; pixel < run.end; pixel += kTile) {
      const Index count = run.end - pixel;
      for_vectors(half, [&](Index c, auto lanes) INLINED {
        const Index offset = (pixel - run.begin) * stride + c;
        Tile a, b;
        read_tile<Filtered>(a, rows, offset, stride, first_filters_.at(view, c));
        if constexpr (Kind != Gate::none) {
          read_tile<Filtered>(b, rows, offset + padded(half), stride, second_filters_.at(view, c));
        }
        float* out = a_.out + pixel * out_stride + c;
        UNROLL for (int i = 0; i < kTile; i++) {
          if (i >= count) break;
          const Vec activated = Kind == Gate::gelu ? gelu(a[i]) : a[i];
          if constexpr (Backward) {
            const Vec grad = load(a_.grad + (pixel + i) * half + c, lanes);
            store(out + i * out_stride, Kind == Gate::gelu ? grad * b[i] * gelu_slope(a[i]) : grad * b[i], lanes);
            store(out + i * out_stride + half, grad * activated, lanes);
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
  Index half_, stride_, strips_, strip_width_;
  Projection first_, second_;
  Filters first_filters_, second_filters_;
};

inline void norm_gate(const Job& job, const NormGate& a) { NormGateKernel(job, a).run(); }

}  // namespace stereosr::INSTRUCTION_SET
