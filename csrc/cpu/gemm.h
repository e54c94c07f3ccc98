// The one matrix product: a register tile of broadcast left values times vectors of right values.
#pragma once
#include "bf16x2.h"
#include "lookahead.h"

namespace stereosr::INSTRUCTION_SET {

// rows x depth, in any strides, so a transposed matrix costs nothing.
struct Left {
  const float* data;
  Index row_stride, depth_stride;
};

INLINE Left by_rows(const float* data, Index stride) { return {data, stride, 1}; }
INLINE Left by_columns(const float* data, Index stride) { return {data, 1, stride}; }

// depth x columns, readable up to a whole vector past its last column.
struct Right {
  const float* data;
  Index columns, depth_stride;
  Index column_step = 1;  // the panel that starts at column c is at data + c * column_step
};

// A matrix that is not in panels can stand on either side.
INLINE Left by_rows(Right matrix) { return by_rows(matrix.data, matrix.depth_stride); }

constexpr int kWidestPanel = kRegisters == 32 ? 4 : 3;
constexpr int tile_rows(int vectors) { return kRegisters == 32 ? (vectors == 4 ? 6 : 8) : (vectors == 3 ? 4 : 6); }

// Columns that one register tile covers: as many as possible without leaving a last panel of one vector.
INLINE Index panel_width(Index columns) {
  const Index vectors = ceil_div(columns, kLanes);
  if (vectors <= kWidestPanel) return vectors * kLanes;
  if (kWidestPanel == 3) return (vectors == 4 ? 2 : 3) * kLanes;
  return (vectors % 4 != 0 && (vectors % 3 == 0 || vectors % 4 == 1) ? 3 : 4) * kLanes;
}

// About how many steps a product gives its lookahead.
INLINE Index tile_count(Index rows, Index columns) {
  const Index width = panel_width(columns);
  return ceil_div(rows, tile_rows(width / kLanes)) * ceil_div(columns, width);
}

template <int Vectors, bool Bf16x2, class Start, class Finish>
[[gnu::noinline]] void multiply_panel(Left left, Index rows, const float* panel, Index panel_stride, Index depth,
                                      Index column, Start start, Finish finish, Lookahead* ahead) {
  constexpr int Rows = tile_rows(Vectors);
  for (Index row = 0; row < rows; row += Rows) {
    if (ahead) ahead->step();
    // A short last tile repeats its final row, and drops the repeats.
    const Index last = min(rows - row, Rows) - 1;
    const float* lefts[Rows];
    Vec sums[Rows][Vectors];
    UNROLL for (int r = 0; r < Rows; r++) {
      const Index source = row + min(r, last);
      lefts[r] = left.data + source * left.row_stride;
      UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = start(source, column + v * kLanes);
    }
    const float* right = panel;
    Index offset = 0, remaining = depth;
    do {
      Vec rights[Vectors];
      UNROLL for (int v = 0; v < Vectors; v++) rights[v] = load(right + v * kLanes);
      UNROLL for (int r = 0; r < Rows; r++) {
        const float* value = lefts[r] + offset;
        UNROLL for (int v = 0; v < Vectors; v++) {
          sums[r][v] = Bf16x2 ? dot_bf16x2(sums[r][v], value, rights[v]) : sums[r][v] + splat(*value) * rights[v];
        }
      }
      right += panel_stride;
      offset += left.depth_stride;
    } while (--remaining);
    UNROLL for (int r = 0; r < Rows; r++) {
      if (r > last) break;
      UNROLL for (int v = 0; v < Vectors; v++) finish(row + r, column + v * kLanes, sums[r][v]);
    }
  }
}

// Calls finish(row, column, start(row, column) + left x right) for each vector of the product. `depth` is at least 1.
template <bool Bf16x2 = false, class Start, class Finish>
INLINE void multiply(Left left, Index rows, Right right, Index depth, Start start, Finish finish,
                     Lookahead* ahead = nullptr) {
  const Index width = panel_width(right.columns), steps = Bf16x2 ? ceil_div(depth, 2) : depth;
  for (Index column = 0; column < right.columns; column += width) {
    const float* panel = right.data + column * right.column_step;
    const auto run = [&]<int Vectors>() INLINED {
      multiply_panel<Vectors, Bf16x2>(left, rows, panel, right.depth_stride, steps, column, start, finish, ahead);
    };
    switch (ceil_div(min(width, right.columns - column), kLanes)) {
      case 1: run.template operator()<1>(); break;
      case 2: run.template operator()<2>(); break;
      case 3: run.template operator()<3>(); break;
      default: run.template operator()<kWidestPanel>();
    }
  }
}

// Common ways to start and finish a product. Matrices here have rows padded to whole vectors.
struct FromZero {
  INLINED Vec operator()(Index, Index) const { return Vec{}; }
};

struct From {
  const float* data;
  Index stride;  // 0 starts every row from the same values
  INLINED Vec operator()(Index row, Index column) const { return load(data + row * stride + column); }
};

struct Into {
  float* data;
  Index stride;
  INLINED void operator()(Index row, Index column, Vec v) const { store(data + row * stride + column, v); }
};

template <bool Bf16x2 = false>
INLINE void multiply_add(Left left, Index rows, Right right, Index depth, float* sums, Index stride,
                         Lookahead* ahead = nullptr) {
  multiply<Bf16x2>(left, rows, right, depth, From{sums, stride}, Into{sums, stride}, ahead);
}

// Storage for a right operand that keeps each panel contiguous.
struct Panels {
  float* data;
  Index columns, depth;

  static Index floats(Index columns, Index depth) {
    const Index width = panel_width(columns);
    return ceil_div(columns, width) * width * depth;
  }
  static Index floats_up_to(Index columns, Index depth) { return (padded(columns) + kWidestPanel * kLanes) * depth; }
  Index width() const { return panel_width(columns); }
  float* at(Index column) const { return data + column / width() * width() * depth + column % width(); }
  operator Right() const { return {data, columns, width(), depth}; }

  // Fills the vector of columns at `column` from a matrix that has one row for each column, scaled lane by lane.
  void pack_transposed(Index column, auto source, Index stride, Vec scale) const {
    const Part count = lanes_at(column, columns);
    float* target = at(column);
    for (Index k = 0, step = width(), length = depth; k < length; k += kLanes) {
      transpose_block(source + (column * stride + k), stride, count, lanes_at(k, length),
                      [=](int i, Vec v) INLINED { store(target + (k + i) * step, v * scale); });
    }
  }

  void pack_transposed(auto source, Index stride) const {
    for (Index column = 0; column < columns; column += kLanes) pack_transposed(column, source, stride, splat(1));
  }

  void to_bf16x2(Index column) const { to_bf16x2_down(at(column), width(), depth, kLanes); }
  void to_bf16x2() const {
    for (Index column = 0; kBf16x2 && column < columns; column += kLanes) to_bf16x2(column);
  }
};

}  // namespace stereosr::INSTRUCTION_SET
