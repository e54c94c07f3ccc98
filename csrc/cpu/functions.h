// Elementary functions on vectors, to float32's precision. All pass NaN through.
#pragma once
#include "simd.h"

namespace stereosr::INSTRUCTION_SET {

constexpr float kLog2E = 1.44269504f;
constexpr float kInfinity = __builtin_inff();

// 2^x for x up to 127. Results stop at 2^-80, so that products with them do not become slow subnormals.
INLINE Vec exp2(Vec x) {
  x = max(splat(-80), x);
#ifdef __AVX512F__
  const Vec whole = _mm512_maskz_roundscale_ps(-1, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  constexpr float rounder = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
  const Vec shifted = x + rounder, whole = shifted - rounder;
#endif
  const Vec f = x - whole;
  // Minimax on [-1/2, 1/2], relative error 9e-8.
  const Vec power = 1 + f * (0.69314698f + f * (0.24022242f + f * (0.05550734f + f * (0.00967152f + f * 0.00132647f))));
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(-1, power, whole);
#else
  return power * (Vec)((Bits)shifted << 23);
#endif
}

// For normal positive x, from the series of atanh.
INLINE Vec log2(Vec x) {
  const Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;  // leaves a mantissa between the roots of 1/2 and 2
  const Vec mantissa = (Vec)((Ints)x - exponent * (1 << 23));
  const Vec s = (mantissa - 1) / (mantissa + 1), t = s * s;
  const Vec series = 1 + t * (1.0f / 3 + t * (1.0f / 5 + t * (1.0f / 7 + t * (1.0f / 9))));
  // x - x passes NaN through.
  return __builtin_convertvector(exponent, Vec) + 2 * kLog2E * s * series + (x - x);
}

// The normal distribution's upper tail for t in [0, 6], from a minimax fit of its logarithm. Absolute error 2e-7.
INLINE Vec normal_tail(Vec t) {
  const Vec high = -0.0530276808f + t * (0.00782352212f + t * (-0.000689349727f + t * 2.38629473e-05f));
  return exp2(-1 + t * (-1.15112185f + t * (-0.459041512f + t * high)));
}

INLINE Vec gelu(Vec x) {
  const Vec t = min(splat(6), abs(x));
  return max(Vec{}, x) - t * normal_tail(t);
}

INLINE Vec gelu_slope(Vec x) {
  const Vec t = min(splat(6), abs(x));
  const Vec below = normal_tail(t) - t * 0.39894228f * exp2(t * t * (-0.5f * kLog2E));
  return x < 0 ? below : 1 - below;
}

INLINE Vec inverse_sqrt(Vec x) {
#if defined(__AVX512F__)
  x = _mm512_maskz_sqrt_ps(-1, x);
#elif defined(__AVX2__)
  x = _mm256_sqrt_ps(x);
#else
  UNROLL for (int i = 0; i < kLanes; i++) x[i] = __builtin_sqrtf(x[i]);
#endif
  return 1 / x;
}

}  // namespace stereosr::INSTRUCTION_SET
