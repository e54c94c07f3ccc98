// What a depthwise filter reads. A dilated filter is a plain one on each sub-grid of every dilation-th row and column.
// A thread walks down a strip of a sub-grid, and copies each input row once into a ring: as float32, with zeros outside
// the image, and with one vector of channels in consecutive places. The filter then has no edges and no strides.
#pragma once
#include "stencil.h"

namespace stereosr::INSTRUCTION_SET {

// A tile's sums, a run of taps and one input must all fit in registers.
constexpr int kStencilTile = kRegisters == 32 ? 16 : 10, kLongestRun = kRegisters == 32 ? 7 : 4;

// One vector of channels, in up to `kStencilTile` neighbours along a row of a sub-grid.
struct StencilTile {
  // The filter's rows that fall inside the image, and where the ring holds them.
  struct Rows {
    Index first, end, columns;
    const float* lines[kMostFilterRows];
  };

  const Rows& rows;
  Index in_ring;
  Index channel, in_map, step, pixels;
  Part lanes;

  // Calls body<Taps>(first tap, inputs) for runs of taps that together cover those rows.
  template <class Body>
  INLINED void for_tap_runs(Body body) const {
    cover<kLongestRun>(0, body);
  }

  // Calls body(i, offset in a map, lanes) for the pixels that exist.
  template <class Body>
  INLINED void for_pixels(Body body) const {
    const Index start = in_map, stride = step, count = pixels;
    if (count == kStencilTile && lanes.count == kLanes) {
      UNROLL for (int i = 0; i < kStencilTile; i++) body(i, start + i * stride, Whole{});
    } else {
      UNROLL for (int i = 0; i < kStencilTile; i++) {
        if (i < count) body(i, start + i * stride, lanes);
      }
    }
  }

 private:
  template <int Taps, class Body>
  INLINED void cover(Index column, Body body) const {
    for (const Index columns = rows.columns, first = rows.first, end = rows.end; column + Taps <= columns;
         column += Taps) {
      for (Index row = first; row < end; row++) {
        body.template operator()<Taps>(row * columns + column, Line{rows.lines[row] + in_ring + column * kLanes});
      }
    }
    if constexpr (Taps > 1) cover<Taps - 1>(column, body);
  }
};

// How a map is cut into tasks. Each is one row of a strip: some channels of some columns of a sub-grid.
struct Strips {
  Index slices, vectors, phases, strips, columns, ring_rows;

  Strips(const Job& job, const Stencil& s) {
    constexpr Index kMostChannels = 128, kRingFloats = 40 << 10;
    const Index tiles = ceil_div(job.width, s.dilation * kStencilTile);
    vectors = padded(ceil_div(job.channels, ceil_div(job.channels, kMostChannels))) / kLanes;
    slices = ceil_div(job.channels, vectors * kLanes);
    phases = min(s.dilation, job.width);
    ring_rows = min(s.rows, ceil_div(job.height, s.dilation));
    const Index fitting = kRingFloats / (ring_rows * vectors * kLanes) - (s.columns - 1);
    columns = ceil_div(tiles, ceil_div(tiles, max(fitting / kStencilTile, 2))) * kStencilTile;
    strips = ceil_div(tiles * kStencilTile, columns);
  }

  Index tasks(const Job& job) const { return job.batch * slices * phases * strips * job.height; }
};

class SubGridRing {
 public:
  SubGridRing(const Job& job, const Stencil& stencil, Map input, Arena& arena)
      : job_(job),
        stencil_(stencil),
        input_(input),
        cut_(job, stencil),
        line_floats_((cut_.columns + stencil.columns - 1) * kLanes),
        row_floats_(cut_.vectors * line_floats_ + kLineFloats),
        data_(arena.take(cut_.ring_rows * row_floats_)) {}

  // Calls body(tile, view) for a task's tiles. `aligned` is the map that the body touches at the tile itself.
  template <class Body>
  INLINED void for_tiles(Index task, Map aligned, Body body) {
    const Origin origin = locate(task);
    const Index dilation = stencil_.dilation, centre = stencil_.rows / 2, channels = job_.channels;
    StencilTile::Rows rows;
    rows.first = max(centre - origin.y / dilation, 0);
    rows.end = min(centre + (job_.height - 1 - origin.y) / dilation + 1, stencil_.rows);
    rows.columns = stencil_.columns;
    const bool continuing = task == next_task_ && origin.y >= dilation;
    next_task_ = task + 1;
    for (Index row = rows.first; row < rows.end; row++) {
      float* slot = data_ + (origin.y / dilation + row - centre) % cut_.ring_rows * row_floats_;
      rows.lines[row] = slot;
      if (!continuing || row == stencil_.rows - 1) copy_row(slot, origin, origin.y + (row - centre) * dilation);
    }

    const Index step = dilation * channels, down = job_.width * step, start = offset(origin.image, origin.y, origin.x);
    const Index next_input = (centre + 1) * down + stencil_.columns / 2 * step;
    const Index columns = min(ceil_div(job_.width - origin.x, dilation), cut_.columns);
    // The next task's pixels are fetched in their own order, a few for each tile.
    const Index first = start + origin.channels.begin,
                per_tile = ceil_div(kStencilTile * kLanes, padded(origin.channels.size()));
    Index fetched = 0;
    const int view = view_of_image(job_, origin.image);
    for (Index c = origin.channels.begin, line = 0; c < origin.channels.end; c += kLanes, line += line_floats_) {
      for (Index column = 0; column < columns; column += kStencilTile) {
        const Index at = start + column * step + c, pixels = min(columns - column, kStencilTile);
        for (const Index end = min(fetched + per_tile, columns); fetched < end; fetched++) {
          prefetch(input_ + (first + next_input + fetched * step), origin.channels.size());
          prefetch(aligned + (first + down + fetched * step), origin.channels.size());
        }
        body(StencilTile{rows, line + column * kLanes, c, at, step, pixels, lanes_at(c, channels)}, view);
      }
    }
  }

 private:
  // A task's first pixel, and its channels.
  struct Origin {
    Index image, y, x;
    Range channels;
  };

  // Tasks go down one sub-grid's rows after another, so the next one needs only one new row.
  Origin locate(Index task) const {
    const auto split_off = [&](Index size) {
      const Index coordinate = task % size;
      task /= size;
      return coordinate;
    };
    const Index dilation = stencil_.dilation, turn = split_off(job_.height);
    const Index shorter = job_.height / dilation, in_longer = job_.height % dilation * (shorter + 1);
    const Index y = turn < in_longer ? turn / (shorter + 1) + turn % (shorter + 1) * dilation
                                     : job_.height % dilation + (turn - in_longer) / shorter +
                                           (turn - in_longer) % shorter * dilation;
    const Index phase = split_off(cut_.phases), left = split_off(cut_.strips) * cut_.columns * dilation;
    const Index channel = split_off(cut_.slices) * cut_.vectors * kLanes;
    return {task, y, left + phase, {channel, min(channel + cut_.vectors * kLanes, job_.channels)}};
  }

  Index offset(Index image, Index y, Index x) const {
    return ((image * job_.height + y) * job_.width + x) * job_.channels;
  }

  [[gnu::noinline]] void copy_row(float* slot, const Origin& origin, Index y) const {
    const Index dilation = stencil_.dilation, step = dilation * job_.channels, length = line_floats_ / kLanes;
    const Index x = origin.x - stencil_.columns / 2 * dilation;
    const Index first = x < 0 ? ceil_div(-x, dilation) : 0, end = min(ceil_div(job_.width - x, dilation), length);
    with_type(input_ + (offset(origin.image, y, x) + origin.channels.begin), [&](const auto* row) INLINED {
      for_vectors(origin.channels.size(), [=](Index c, auto lanes) INLINED {
        float* line = slot + c * length;
        for (Index i = 0; i < first; i++) store(line + i * kLanes, Vec{});
        for (Index i = first; i < end; i++) store(line + i * kLanes, load(row + (i * step + c), lanes));
        for (Index i = end; i < length; i++) store(line + i * kLanes, Vec{});
      });
    });
  }

  const Job& job_;
  const Stencil& stencil_;
  Map input_;
  Strips cut_;
  Index line_floats_, row_floats_;
  float* data_;
  Index next_task_ = -1;
};

}  // namespace stereosr::INSTRUCTION_SET
