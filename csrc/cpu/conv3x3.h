// The dense 3x3 convolution, as 36 matrix products over runs of Winograd tiles. They are never in bf16x2: the
// transforms magnify rounding too much for bfloat16.
#pragma once
#include "gemm.h"
#include "winograd.h"

namespace stereosr::INSTRUCTION_SET {

constexpr Index kTilesPerRun = 24;

INLINE Index tiles_in(const Job& job) {
  return job.batch * ceil_div(job.height, winograd::kTile) * ceil_div(job.width, winograd::kTile);
}

// The distance between an operand's 36 matrices: an odd number of lines, so that they spread over the cache's sets.
INLINE Index place_step(Index floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

// A tile of a map that has `channels` channels, and `Halo` more pixels on each side.
template <int Halo>
class MapTile {
 public:
  MapTile(const Job& job, Index tile, Index channels)
      : height_(job.height), width_(job.width), channels_(channels), line_(job.width * channels) {
    const Index across = ceil_div(width_, winograd::kTile), down = ceil_div(height_, winograd::kTile);
    top_ = tile / across % down * winograd::kTile - Halo;
    left_ = tile % across * winograd::kTile - Halo;
    start_ = (tile / across / down * height_ + top_) * line_ + left_ * channels;
  }

  // Calls body(offset, lanes, at, has) for each vector of some channels. at(y, x) is an offset in the map if has(y, x).
  template <class Body>
  INLINED void for_channels(Range channels, Body body) const {
    const bool whole = top_ >= 0 && left_ >= 0 && top_ + kSide <= height_ && left_ + kSide <= width_;
    for (Index c = 0; c < channels.size(); c += kLanes) {
      const auto at = [start = start_ + channels.begin + c, line = line_, step = channels_](int y, int x)
                          INLINED { return start + y * line + x * step; };
      if (whole && c + kLanes <= channels.size()) {
        body(c, Whole{}, at, [](int, int) INLINED { return true; });
      } else {
        body(c, lanes_at(c, channels.size()), at, [this](int y, int x) INLINED {
          return uint64_t(top_ + y) < uint64_t(height_) && uint64_t(left_ + x) < uint64_t(width_);
        });
      }
    }
  }

 private:
  static constexpr int kSide = winograd::kTile + 2 * Halo;
  Index height_, width_, channels_, line_, top_, left_, start_;
};

// Fills 36 matrices that have a padded row for each tile: from inputs if `Halo` is 1, else from gradients.
template <int Halo>
[[gnu::noinline]] void transform_tiles(float* target, Index step, const Job& job, Map map, Index map_channels,
                                       Range tiles, Range channels) {
  with_type(map, [&](const auto* values) INLINED {
    for (Index tile = tiles.begin; tile < tiles.end; tile++, target += padded(channels.size())) {
      const MapTile<Halo> pixels(job, tile, map_channels);
      pixels.for_channels(channels, [=](Index c, auto lanes, auto at, auto has) INLINED {
        const auto get = [=](int y, int x) INLINED { return has(y, x) ? load(values + at(y, x), lanes) : Vec{}; };
        if constexpr (Halo) {
          winograd::from_pixels(get, {target + c, step});
        } else {
          winograd::from_gradients(get, {target + c, step});
        }
      });
    }
  });
}

class Conv3x3Kernel {
 public:
  Conv3x3Kernel(const Job& job, const Conv3x3& a)
      : job_(job),
        a_(a),
        inputs_(job.channels / a.groups),
        outputs_(a.outputs / a.groups),
        filter_step_(place_step(Panels::floats(outputs_, inputs_))),
        filters_(a.groups * winograd::kPoints * filter_step_) {
    const Index vectors = ceil_div(outputs_, kLanes);
    parallel_for(job, a.groups * vectors, 0, [&](Index task, Arena) { pack(task / vectors, task % vectors * kLanes); });
  }

  void run() const {
    const Index width = panel_width(outputs_), stride = padded(inputs_), tiles = tiles_in(job_);
    const Index in_step = place_step(kTilesPerRun * stride), out_step = place_step(kTilesPerRun * width);
    const Index runs = ceil_div(tiles, kTilesPerRun);
    parallel_for(job_, runs * a_.groups, winograd::kPoints * (in_step + out_step), [&](Index task, Arena arena) {
      const Index group = task % a_.groups, first = task / a_.groups * kTilesPerRun;
      const Range run{first, min(first + kTilesPerRun, tiles)};
      float *inputs = arena.base, *products = inputs + winograd::kPoints * in_step;
      transform_tiles<1>(inputs, in_step, job_, a_.x, job_.channels, run, {group * inputs_, (group + 1) * inputs_});
      for (Index column = 0; column < outputs_; column += width) {
        const Index columns = min(width, outputs_ - column), channel = group * outputs_ + column;
        for (int point = 0; point < winograd::kPoints; point++) {
          Lookahead ahead(tile_count(run.size(), columns));
          const float* panel = filter(group, point).at(column);
          ahead.add({const_cast<float*>(panel), false}, filter_step_, width * inputs_);
          multiply(by_rows(inputs + point * in_step, stride), run.size(), Right{panel, columns, width}, inputs_,
                   FromZero{}, Into{products + point * out_step, width}, &ahead);
        }
        finish(products, out_step, width, run, {channel, channel + columns});
      }
    });
  }

 private:
  Panels filter(Index group, int point) const {
    return {filters_.data + (group * winograd::kPoints + point) * filter_step_, outputs_, inputs_};
  }

  void pack(Index group, Index column) const {
    const Index output_stride = a_.transposed ? 9 : 9 * inputs_, input_stride = a_.transposed ? 9 * outputs_ : 9;
    const float* weight = a_.weight.left + group * outputs_ * inputs_ * 9 + column * output_stride;
    const Panels panels = filter(group, 0);
    float* target = panels.at(column);
    for (Index input = 0, step = panels.width(); input < inputs_; input++, target += step) {
      Vec taps[9];
      for (Index first = 0; first < 9; first += kLanes) {
        transpose_block(weight + (input * input_stride + first), output_stride, lanes_at(column, outputs_),
                        lanes_at(first, 9),
                        [&](int i, Vec v) INLINED { taps[a_.transposed ? 8 - first - i : first + i] = v; });
      }
      winograd::from_taps([&](int y, int x) INLINED { return taps[3 * y + x]; }, {target, filter_step_});
    }
  }

  [[gnu::noinline]] void finish(float* products, Index step, Index stride, Range tiles, Range channels) const {
    const float* bias = a_.bias.left;
    const Map residual = a_.residual;
    with_type(a_.out, [&](auto* out) INLINED {
      for (Index tile = tiles.begin; tile < tiles.end; tile++, products += stride) {
        MapTile<0>(job_, tile, a_.outputs).for_channels(channels, [=](Index c, auto lanes, auto at, auto has) INLINED {
          const Vec offset = bias ? load(bias + channels.begin + c, lanes) : Vec{};
          winograd::to_pixels({products + c, step}, [=](int y, int x, Vec v) INLINED {
            if (has(y, x))
              store(out + at(y, x), v + (residual ? offset + load(residual + at(y, x), lanes) : offset), lanes);
          });
        });
      }
    });
  }

  const Job& job_;
  const Conv3x3& a_;
  Index inputs_, outputs_, filter_step_;
  Buffer filters_;
};

inline void conv3x3(const Job& job, const Conv3x3& a) { Conv3x3Kernel(job, a).run(); }

// A task sums a block of one group's inputs against a block of its outputs, over one part of the tiles.
inline void conv3x3_weight_gradients(const Job& job, const Conv3x3WeightGradients& a) {
  constexpr Index kBlock = 48;
  const Index inputs = job.channels / a.groups, outputs = a.outputs / a.groups;
  const Index in_blocks = ceil_div(inputs, kBlock), out_blocks = ceil_div(outputs, kBlock);
  const Index step = place_step(kTilesPerRun * kBlock), sum_step = place_step(kBlock * kBlock);
  const Index tasks = a.partials.parts * a.groups * out_blocks * in_blocks;
  parallel_for(job, tasks, winograd::kPoints * (2 * step + sum_step), [&](Index task, Arena arena) {
    const Index input = task % in_blocks * kBlock, output = task / in_blocks % out_blocks * kBlock;
    const Index group = task / in_blocks / out_blocks % a.groups, part = task / in_blocks / out_blocks / a.groups;
    const Index columns = min(kBlock, inputs - input), rows = min(kBlock, outputs - output), stride = padded(columns);
    const Index first_input = group * inputs + input, first_output = group * outputs + output;
    float *pixels = arena.base, *grads = pixels + winograd::kPoints * step, *sums = grads + winograd::kPoints * step;
    fill(sums, winograd::kPoints * sum_step, 0);
    const Range tiles = items_of_partial(a.partials, tiles_in(job), part);
    for (Index first = tiles.begin; first < tiles.end; first += kTilesPerRun) {
      const Range run{first, min(first + kTilesPerRun, tiles.end)};
      transform_tiles<1>(pixels, step, job, a.x, job.channels, run, {first_input, first_input + columns});
      transform_tiles<0>(grads, step, job, a.grad_out, a.outputs, run, {first_output, first_output + rows});
      for (int point = 0; point < winograd::kPoints; point++) {
        multiply_add(by_columns(grads + point * step, padded(rows)), rows,
                     Right{pixels + point * step, columns, stride}, run.size(), sums + point * sum_step, stride);
      }
    }
    for (Index row = 0; row < rows; row++) {
      float* taps = a.sums + (part * a.outputs + first_output + row) * 9 * inputs + input;
      for (Index c = 0; c < columns; c += kLanes) {
        winograd::to_taps({sums + row * stride + c, sum_step}, [=](int y, int x, Vec v) INLINED {
          store(taps + (3 * y + x) * inputs + c, v, lanes_at(c, columns));
        });
      }
    }
  });
}

}  // namespace stereosr::INSTRUCTION_SET
