// Winograd's F(4x4, 3x3): a 4x4 tile of a 3x3 convolution from 36 products instead of 144 (Lavin and Gray, 2016).
// With the three transforms below, tile = to_pixels(from_taps(filter) * from_pixels(6x6 inputs)), point by point.
#pragma once
#include "parallel.h"

namespace stereosr::INSTRUCTION_SET::winograd {

constexpr int kTile = 4, kSpan = 6, kPoints = kSpan * kSpan;

// The points are 0, +-kNear, +-kFar and infinity. These round several times less than the textbook's 1 and 2.
constexpr float kNear = 0.625f, kFar = 1.5f, kNear2 = kNear * kNear, kFar2 = kFar * kFar;
using Line = Vec[kSpan];

INLINE void from_pixels(Line& v) {
  const Vec near_even = v[4] - kFar2 * v[2], near_odd = v[3] - kFar2 * v[1];
  const Vec far_even = v[4] - kNear2 * v[2], far_odd = v[3] - kNear2 * v[1];
  v[0] = kNear2 * kFar2 * v[0] + (v[4] - (kNear2 + kFar2) * v[2]);
  v[5] = kNear2 * kFar2 * v[1] + (v[5] - (kNear2 + kFar2) * v[3]);
  v[1] = near_even + kNear * near_odd, v[2] = near_even - kNear * near_odd;
  v[3] = far_even + kFar * far_odd, v[4] = far_even - kFar * far_odd;
}

// The values of a polynomial of `Count` coefficients at the points.
template <int Count>
INLINE void evaluate(Line& v) {
  const Vec near_even = v[0] + kNear2 * v[2], near_odd = Count == 4 ? v[1] + kNear2 * v[3] : v[1];
  const Vec far_even = v[0] + kFar2 * v[2], far_odd = Count == 4 ? v[1] + kFar2 * v[3] : v[1];
  v[5] = v[Count - 1];
  v[1] = near_even + kNear * near_odd, v[2] = near_even - kNear * near_odd;
  v[3] = far_even + kFar * far_odd, v[4] = far_even - kFar * far_odd;
}

// The transpose of `evaluate`.
template <int Count>
INLINE void collect(Line& v) {
  const Vec near_even = v[1] + v[2], near_odd = v[1] - v[2], far_even = v[3] + v[4], far_odd = v[3] - v[4];
  v[0] += near_even + far_even;
  v[1] = kNear * near_odd + kFar * far_odd;
  v[2] = kNear2 * near_even + kFar2 * far_even;
  v[3] = kNear2 * kNear * near_odd + kFar2 * kFar * far_odd;
  v[Count - 1] += v[5];
}

// Divides by the denominators of Lagrange's basis.
INLINE void weigh(Line& v) {
  constexpr float near = 1 / (2 * kNear2 * (kNear2 - kFar2)), far = 1 / (2 * kFar2 * (kFar2 - kNear2));
  v[0] *= 1 / (kNear2 * kFar2), v[1] *= near, v[2] *= near, v[3] *= far, v[4] *= far;
}

// Applies a transform of `From` values into `To` along both axes, from get(y, x) to put(y, x, value).
template <int From, int To>
INLINE void on_both_axes(auto transform, auto get, auto put) {
  Vec half_way[From][To];
  for (int y = 0; y < From; y++) {
    Line line;
    UNROLL for (int x = 0; x < From; x++) line[x] = get(y, x);
    transform(line);
    UNROLL for (int x = 0; x < To; x++) half_way[y][x] = line[x];
  }
  for (int x = 0; x < To; x++) {
    Line line;
    UNROLL for (int y = 0; y < From; y++) line[y] = half_way[y][x];
    transform(line);
    UNROLL for (int y = 0; y < To; y++) put(y, x, line[y]);
  }
}

// One vector in each of the 36 matrices of a transformed operand.
struct Places {
  float* first;
  Index step;

  INLINED Vec operator()(int y, int x) const { return load(first + (y * kSpan + x) * step); }
  INLINED void operator()(int y, int x, Vec v) const { store(first + (y * kSpan + x) * step, v); }
};

INLINE void from_pixels(auto get, Places put) {
  on_both_axes<kSpan, kSpan>([](Line& v) INLINED { from_pixels(v); }, get, put);
}
INLINE void from_taps(auto get, Places put) {
  on_both_axes<3, kSpan>([](Line& v) INLINED { evaluate<3>(v), weigh(v); }, get, put);
}
INLINE void to_pixels(Places get, auto put) {
  on_both_axes<kSpan, kTile>([](Line& v) INLINED { collect<kTile>(v); }, get, put);
}

// The transposes of the last two, for the filter's gradient.
INLINE void from_gradients(auto get, Places put) {
  on_both_axes<kTile, kSpan>([](Line& v) INLINED { evaluate<kTile>(v); }, get, put);
}
INLINE void to_taps(Places get, auto put) {
  on_both_axes<kSpan, 3>([](Line& v) INLINED { weigh(v), collect<3>(v); }, get, put);
}

}  // namespace stereosr::INSTRUCTION_SET::winograd
