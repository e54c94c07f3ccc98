// Reading and writing maps, whose elements may be bfloat16. Arithmetic is always on float32 vectors.
#pragma once
#include "simd.h"

namespace stereosr::INSTRUCTION_SET {

using BFloat16 = uint16_t;
using Halves = BFloat16 __attribute__((vector_size(2 * kLanes)));
// Rows of floats are also narrowed in place.
typedef BFloat16 UnalignedHalves __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));

INLINE Vec widen(Halves halves) {
#if defined(__AVX512F__)
  return (Vec)((Bits)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)halves) << 16);
#elif defined(__AVX2__)
  return (Vec)((Bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
  return (Vec)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

// The nearest bfloat16, with ties to even, in the low half of each lane. Rounding must not carry out of a NaN.
INLINE Bits nearest_bfloat16(Vec v) {
  const Bits bits = (Bits)v;
  return (v == v ? bits + 0x7fff + (bits >> 16 & 1) : ~Bits{}) >> 16;
}

INLINE Halves narrow(Vec v) {
#if defined(__AVX512BF16__)
  return (Halves)_mm512_cvtneps_pbh(v);
#elif defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i lanes = (__m256i)nearest_bfloat16(v);
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
#else
  return __builtin_convertvector(nearest_bfloat16(v), Halves);
#endif
}

INLINE Vec load(const BFloat16* p, Whole = {}) { return widen(*reinterpret_cast<const UnalignedHalves*>(p)); }
INLINE void store(BFloat16* p, Vec v, Whole = {}) { *reinterpret_cast<UnalignedHalves*>(p) = narrow(v); }

#if defined(__AVX512F__)
INLINE Vec load(const BFloat16* p, Part part) { return widen((Halves)_mm256_maskz_loadu_epi16(mask(part), p)); }
INLINE void store(BFloat16* p, Vec v, Part part) { _mm256_mask_storeu_epi16(p, mask(part), (__m256i)narrow(v)); }
#else
INLINE Vec load(const BFloat16* p, Part part) {
  if (part.count == kLanes) return load(p);
#ifdef __AVX2__
  const __m128i pairs = _mm_cmpgt_epi32(_mm_set1_epi32(part.count / 2), _mm_setr_epi32(0, 1, 2, 3));
  const Vec even = widen((Halves)_mm_maskload_epi32(reinterpret_cast<const int*>(p), pairs));
  return part.count % 2 ? (lane_numbers() == int(part.count - 1) ? widen(Halves{} + p[part.count - 1]) : even) : even;
#else
  const BFloat16 zero = 0;
  return widen(Halves{p[0], part.count > 1 ? p[1] : zero, part.count > 2 ? p[2] : zero, zero});
#endif
}
INLINE void store(BFloat16* p, Vec v, Part part) {
  part.count == kLanes ? store(p, v) : store_first(p, narrow(v), part.count);
}
#endif

// Calls body(pointer) with the map's own element type, for loops that must not test it at each step.
template <class Body>
INLINE auto with_type(Map map, Body body) {
  return map.narrow ? body(static_cast<BFloat16*>(map.base) + map.offset)
                    : body(static_cast<float*>(map.base) + map.offset);
}

// A pointer into a map that is known to hold `Element`s.
template <class Element>
INLINE Element* elements(Map map) {
  return map.base ? static_cast<Element*>(map.base) + map.offset : nullptr;
}

template <class Lanes = Whole>
INLINE Vec load(Map map, Lanes lanes = {}) {
  return with_type(map, [&](const auto* p) INLINED { return load(p, lanes); });
}

template <class Lanes = Whole>
INLINE void store(Map map, Vec v, Lanes lanes = {}) {
  with_type(map, [&](auto* p) INLINED { store(p, v, lanes); });
}

// Calls put(i, column i) for a block of up to a square of values. Lanes past its rows are zero.
template <class Put>
INLINE void transpose_block(auto source, Index stride, Part rows, Part columns, Put put) {
  Square block;
  UNROLL for (int i = 0; i < kLanes; i++) block[i] = i < rows.count ? load(source + i * stride, columns) : Vec{};
  transpose(block);
  UNROLL for (int i = 0; i < kLanes; i++) {
    if (i < columns.count) put(i, block[i]);
  }
}

// Copies rows of `columns` values into rows of floats, padded with zeros to whole vectors.
INLINE void pad_rows(float* target, auto source, Index stride, Index rows, Index columns) {
  const Index width = padded(columns);
  for (Index row = 0; row < rows; row++) {
    for_vectors(columns, [=](Index c, auto lanes)
                             INLINED { store(target + row * width + c, load(source + (row * stride + c), lanes)); });
  }
}

// The reverse of `pad_rows`, with each row scaled by factor(row).
template <class Factor>
INLINE void unpad_rows(auto target, Index stride, const float* source, Index rows, Index columns, Factor factor) {
  const Index width = padded(columns);
  for (Index row = 0; row < rows; row++) {
    const float scale = factor(row);
    for_vectors(columns, [=](Index c, auto lanes) INLINED {
      store(target + (row * stride + c), load(source + row * width + c) * scale, lanes);
    });
  }
}

INLINE void unpad_rows(auto target, Index stride, const float* source, Index rows, Index columns, float scale = 1) {
  unpad_rows(target, stride, source, rows, columns, [=](Index) { return scale; });
}

}  // namespace stereosr::INSTRUCTION_SET
