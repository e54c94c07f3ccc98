// What a depthwise filter reads. A dilated filter is a plain one on each sub-grid of every dilation-th row and column.
// A thread walks down a strip of sub-grids, and copies each input row once into a ring: as float32, with zeros outside
// the image, and with one vector of channels in consecutive places. The filter then has no edges and no strides.
#pragma once
#include "stencil.h"

namespace stereosr::INSTRUCTION_SET {

constexpr int kStencilTile = kRegisters == 32 ? 16 : 8;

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
    const Index columns = rows.columns, first = rows.first, end = rows.end;
    for (Index column = 0; column < columns;) {
      const auto run = [&]<int Taps>() INLINED {
        for (Index row = first; row < end; row++) {
          body.template operator()<Taps>(row * columns + column, Line{rows.lines[row] + in_ring + column * kLanes});
        }
        column += Taps;
      };
      const Index left = columns - column;
      if (left >= 7) {
        run.template operator()<7>();
      } else if (left >= 5) {
        run.template operator()<5>();
      } else if (left >= 3) {
        run.template operator()<3>();
      } else {
        run.template operator()<1>();
      }
    }
  }

  // Calls body(i, place in a map, lanes) for the pixels that exist.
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
};

// How a map is cut into tasks. Each is one row of a strip: some channels of some columns of a few sub-grids.
struct Strips {
  Index slices, vectors, groups, phases, strips, columns, ring_rows;

  Strips(const Job& job, const Stencil& s) {
    constexpr Index kMostChannels = 128, kMostPhases = 4, kRingFloats = 40 << 10;
    const Index all_phases = min(s.dilation, job.width), tiles = ceil_div(job.width, s.dilation * kStencilTile);
    vectors = padded(ceil_div(job.channels, ceil_div(job.channels, kMostChannels))) / kLanes;
    slices = ceil_div(job.channels, vectors * kLanes);
    groups = ceil_div(all_phases, kMostPhases);
    phases = ceil_div(all_phases, groups);
    ring_rows = min(s.rows, ceil_div(job.height, s.dilation));
    const Index fitting = kRingFloats / (ring_rows * vectors * kLanes * phases) - (s.columns - 1);
    columns = ceil_div(tiles, ceil_div(tiles, max(fitting / kStencilTile, 2))) * kStencilTile;
    strips = ceil_div(tiles * kStencilTile, columns);
  }

  Index tasks(const Job& job) const { return job.batch * slices * groups * strips * job.height; }
};

class SubGridRing {
 public:
  SubGridRing(const Job& job, const Stencil& stencil, Map input, Arena& arena)
      : job_(job),
        stencil_(stencil),
        input_(input),
        cut_(job, stencil),
        line_floats_((cut_.columns + stencil.columns - 1) * kLanes),
        row_floats_(cut_.vectors * cut_.phases * line_floats_ + kLineFloats),
        data_(arena.take(cut_.ring_rows * row_floats_)) {}

  // Calls body(tile, view) for a task's tiles. `aligned` is the map that the body touches at the tile itself.
  template <class Body>
  INLINED void for_tiles(Index task, Map aligned, Body body) {
    const Place place = locate(task);
    const Index dilation = stencil_.dilation, centre = stencil_.rows / 2, channels = job_.channels;
    StencilTile::Rows rows;
    rows.first = max(centre - place.y / dilation, 0);
    rows.end = min(centre + (job_.height - 1 - place.y) / dilation + 1, stencil_.rows);
    rows.columns = stencil_.columns;
    const bool continuing = task == next_task_ && place.y >= dilation;
    next_task_ = task + 1;
    for (Index row = rows.first; row < rows.end; row++) {
      float* slot = data_ + (place.y / dilation + row - centre) % cut_.ring_rows * row_floats_;
      rows.lines[row] = slot;
      if (!continuing || row == stencil_.rows - 1) copy_row(slot, place, place.y + (row - centre) * dilation);
    }

    const Index step = dilation * channels, down = job_.width * step, start = row_start(place, place.y);
    const Index next_input = (centre + 1) * down + stencil_.columns / 2 * step;
    const int view = view_of_image(job_, place.image);
    for (Index phase = 0; phase < place.phases; phase++) {
      const Index x = place.x + phase, columns = min(ceil_div(job_.width - x, dilation), cut_.columns);
      for (Index c = place.channels.begin; c < place.channels.end; c += kLanes) {
        for (Index column = 0; column < columns; column += kStencilTile) {
          const Index at = start + x * channels + column * step + c;
          if (c % kLineFloats == 0) {
            prefetch_pixels(input_ + (at + next_input), step);
            prefetch_pixels(aligned + (at + down), step);
          }
          const Index in_ring = line(c - place.channels.begin, phase) + column * kLanes;
          body(StencilTile{rows, in_ring, c, at, step, min(columns - column, kStencilTile), lanes_at(c, channels)},
               view);
        }
      }
    }
  }

 private:
  // A task's first pixel, its channels, and how many sub-grids it covers from that pixel on.
  struct Place {
    Index image, y, x, phases;
    Range channels;
  };

  // Tasks go down one sub-grid's rows after another, so the next one needs only one new row.
  Place locate(Index task) const {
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
    const Index left = split_off(cut_.strips) * cut_.columns * dilation, phase = split_off(cut_.groups) * cut_.phases;
    const Index channel = split_off(cut_.slices) * cut_.vectors * kLanes;
    const Index phases = min(cut_.phases, min(dilation, job_.width - left) - phase);
    return {task, y, left + phase, phases, {channel, min(channel + cut_.vectors * kLanes, job_.channels)}};
  }

  Index row_start(const Place& place, Index y) const {
    return (place.image * job_.height + y) * job_.width * job_.channels;
  }
  Index line(Index channel, Index phase) const { return (phase * cut_.vectors + channel / kLanes) * line_floats_; }

  static INLINED void prefetch_pixels(Map map, Index step) {
    with_type(map,
              [=](const auto* p) INLINED { UNROLL for (int i = 0; i < kStencilTile; i++) prefetch(p + i * step); });
  }

  [[gnu::noinline]] void copy_row(float* slot, const Place& place, Index y) const {
    const Index dilation = stencil_.dilation, channels = job_.channels, count = place.channels.size();
    const Index length = line_floats_ / kLanes, line_floats = line_floats_, step = dilation * channels;
    with_type(input_ + (row_start(place, y) + place.channels.begin), [&](const auto* row) INLINED {
      for (Index phase = 0; phase < place.phases; phase++) {
        const Index x = place.x + phase - stencil_.columns / 2 * dilation;
        const Index first = x < 0 ? ceil_div(-x, dilation) : 0, end = min(ceil_div(job_.width - x, dilation), length);
        float* lines = slot + line(0, phase);
        for_vectors(count, [&](Index c, auto lanes) INLINED {
          float* target = lines + c / kLanes * line_floats;
          const auto* source = row + (x * channels + c);
          for (Index i = 0; i < first; i++) store(target + i * kLanes, Vec{});
          for (Index i = first; i < end; i++) store(target + i * kLanes, load(source + i * step, lanes));
          for (Index i = end; i < length; i++) store(target + i * kLanes, Vec{});
        });
      }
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
