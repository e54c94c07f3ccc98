// CUDA's two 16-bit floats, rounding to nearest even.
#pragma once
#include <bit>
#include <cmath>
#include <cstdint>

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct __half {
  uint16_t bits;

  __half() = default;
  explicit __half(float value) {
    const float size = std::fabs(value);
    if (!(size < 65520.f)) {
      bits = std::isnan(value) ? 0x7fff : 0x7c00;
    } else if (size < 0x1p-14f) {
      bits = std::lrint(size * 0x1p24f);
    } else {
      const auto wide = std::bit_cast<uint32_t>(size * 0x1p-112f);  // moves the exponent's bias from 127 to 15
      bits = (wide + 0xfff + (wide >> 13 & 1)) >> 13;
    }
    bits |= std::signbit(value) << 15;
  }
  explicit operator float() const {
    const uint32_t sign = uint32_t{bits & 0x8000u} << 16, size = uint32_t{bits & 0x7fffu} << 13;
    if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | size | 0x7f800000);
    return std::bit_cast<float>(sign | size) * 0x1p112f;
  }
};

inline auto __floats2bfloat162_rn(float x, float y) {
  struct {
    __nv_bfloat16 x, y;
  } pair{__nv_bfloat16(x), __nv_bfloat16(y)};
  return pair;
}

inline auto __floats2half2_rn(float x, float y) {
  struct {
    __half x, y;
  } pair{__half(x), __half(y)};
  return pair;
}
