// The depthwise convolution. A dilated filter is a plain one on each sub-grid of every dilation-th row and column.
#pragma once
#include "stencil.h"

namespace stereosr::INSTRUCTION_SET {

constexpr int kStencilTile = kRegisters == 32 ? 16 : 8;

// Where a tile lies: its first pixel, a vector of channels, and the filter's rows that fall inside the image.
struct TilePlace {
  Index image, y, x, channel, first_row, end_row;
};

template <bool Edge>
struct StencilTile {
  const Job& job;
  const Stencil& stencil;
  TilePlace place;

  INLINED Index offset(Index y, Index x) const {
    return ((place.image * job.height + y) * job.width + x) * job.channels + place.channel;
  }

  template <class Element>
  INLINED auto cursor(const Element* map, Index y, Index x) const {
    const Index step = stencil.dilation * job.channels;
    if constexpr (Edge) {
      return EdgeCursor<Element>{map + offset(y, x), step,      x,
                                 stencil.dilation,   job.width, lanes_at(place.channel, job.channels)};
    } else {
      return Cursor<Element>{map + offset(y, x), step};
    }
  }

  // Calls body<Taps>(first tap, inputs) for runs of taps that together cover the filter's rows inside the image.
  template <class Body>
  INLINED void for_tap_runs(const auto* map, Body body) const {
    const Index columns = stencil.columns, dilation = stencil.dilation, down = dilation * job.width * job.channels;
    const Index top = place.y + (place.first_row - stencil.rows / 2) * dilation, end = place.end_row * columns;
    for (Index column = 0; column < columns;) {
      const auto run = [&]<int Taps>() INLINED {
        auto inputs = cursor(map, top, place.x + (column - columns / 2) * dilation);
        for (Index tap = place.first_row * columns + column; tap < end; tap += columns, inputs.at += down) {
          body.template operator()<Taps>(tap, inputs);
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
};

// Calls body(tile) for all tiles in a range of rows, counted through the whole batch. The filter reads `input`, and
// `aligned` is the map that is touched at the tile itself.
template <class Body>
INLINE void for_stencil_tiles(const Job& job, const Stencil& stencil, Range rows, Map input, Map aligned, Body body) {
  const Index dilation = stencil.dilation, reach = stencil.columns / 2 * dilation, span = kStencilTile * dilation;
  for (Index first = rows.begin, end; first < rows.end; first = end) {
    const Index image = first / job.height;
    end = min((image + 1) * job.height, rows.end);
    // One sub-grid's rows after another, so that the rows which a filter shares stay in cache.
    for (Index phase = first; phase < min(first + dilation, end); phase++) {
      for (Index row = phase; row < end; row += dilation) {
        const Index row_floats = job.width * job.channels, y = row - image * job.height, centre = stencil.rows / 2;
        const Index first_row = max(centre - y / dilation, 0);
        const Index end_row = min(centre + (job.height - 1 - y) / dilation + 1, stencil.rows);
        Lookahead ahead(ceil_div(job.width, span) * min(dilation, job.width) * ceil_div(job.channels, kLanes));
        ahead.add(input, (row + (centre + 1) * dilation) * row_floats, row_floats);
        ahead.add(aligned, (row + dilation) * row_floats, row_floats);
        for (Index start = 0; start < job.width; start += span) {
          for (Index x = start; x < min(start + dilation, job.width); x++) {
            const bool inside = x >= reach && x + span - dilation + reach < job.width;
            for (Index c = 0; c < job.channels; c += kLanes) {
              ahead.step();
              const TilePlace place{image, y, x, c, first_row, end_row};
              if (inside && c + kLanes <= job.channels) {
                body(StencilTile<false>{job, stencil, place});
              } else {
                body(StencilTile<true>{job, stencil, place});
              }
            }
          }
        }
      }
    }
  }
}

template <bool Edge, class Element>
[[gnu::noinline]] void convolve_tile(const StencilTile<Edge>& tile, const Element* x, const float* taps, Element* out) {
  const Job& job = tile.job;
  const Index dilation = tile.stencil.dilation, step = dilation * job.channels;
  const Vec bias = load(taps + tile.stencil.rows * tile.stencil.columns * kLanes);
  Vec sums[kStencilTile];
  UNROLL for (int i = 0; i < kStencilTile; i++) sums[i] = bias;
  tile.for_tap_runs(x,
                    [&]<int Taps>(Index tap, auto input) INLINED { add_taps<Taps>(sums, taps + tap * kLanes, input); });
  out += tile.offset(tile.place.y, tile.place.x);
  const Index room = job.width - tile.place.x;
  const Part lanes = lanes_at(tile.place.channel, job.channels);
  UNROLL for (int i = 0; i < kStencilTile; i++) {
    if (!Edge) {
      store(out + i * step, sums[i]);
    } else if (i * dilation < room) {
      store(out + i * step, sums[i], lanes);
    }
  }
}

inline void depthwise(const Job& job, const Depthwise& a) {
  const Filters filters(a.weight, a.bias, 0, job.channels, a.stencil.rows * a.stencil.columns, a.flipped);
  parallel_ranges(job, job.batch * job.height, 2 * a.stencil.dilation, 0, [&](Range rows, Arena) {
    with_type(a.x, [&]<class Element>(const Element* x) {
      for_stencil_tiles(job, a.stencil, rows, a.x, a.out, [&](auto tile) INLINED {
        const float* taps = filters.at(view_of_image(job, tile.place.image), tile.place.channel);
        convolve_tile(tile, x, taps, elements<Element>(a.out));
      });
    });
  });
}

// `sums` has one padded row of channels for each tap, then one for the bias.
template <bool Edge, class Element>
[[gnu::noinline]] void correlate_tile(const StencilTile<Edge>& tile, const Element* x, const Element* grad,
                                      float* sums) {
  const Index stride = padded(tile.job.channels);
  sums += tile.place.channel;
  Vec grads[kStencilTile], total{};
  auto incoming = tile.cursor(grad, tile.place.y, tile.place.x);
  UNROLL for (int i = 0; i < kStencilTile; i++) total += grads[i] = incoming.next();
  accumulate(sums + tile.stencil.rows * tile.stencil.columns * stride, total);
  tile.for_tap_runs(x, [&]<int Taps>(Index tap, auto input) INLINED {
    Vec products[Taps] = {};
    slide<kStencilTile, Taps>(input, [&](int i, int k, Vec value) INLINED { products[k] += grads[i] * value; });
    UNROLL for (int k = 0; k < Taps; k++) accumulate(sums + (tap + k) * stride, products[k]);
  });
}

inline void depthwise_weight_gradients(const Job& job, const DepthwiseWeightGradients& a) {
  const Index count = a.stencil.rows * a.stencil.columns + 1, scratch = count * padded(job.channels);
  parallel_for(job, a.partials.views * a.partials.parts, scratch, [&](Index task, Arena arena) {
    fill(arena.base, scratch, 0);
    with_type(a.x, [&]<class Element>(const Element* x) {
      for_stencil_tiles(job, a.stencil, items_of_partial(a.partials, job.batch * job.height, task), a.x, a.grad,
                        [&](auto tile) INLINED { correlate_tile(tile, x, elements<Element>(a.grad), arena.base); });
    });
    unpad_rows(a.sums + task * count * job.channels, job.channels, arena.base, count, job.channels);
  });
}

}  // namespace stereosr::INSTRUCTION_SET
