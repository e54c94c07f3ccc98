// One vector type at the instruction set's native width, and the few operations that operators do not give.
#pragma once
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels.h"

#define INLINE [[gnu::always_inline]] inline
#define INLINED __attribute__((always_inline))  // for lambdas that must share their caller's registers
#define UNROLL _Pragma("GCC unroll 32")

namespace stereosr::INSTRUCTION_SET {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

INLINE Index min(Index a, Index b) { return a < b ? a : b; }
INLINE Index max(Index a, Index b) { return a > b ? a : b; }
INLINE Index clamp(Index x, Index low, Index high) { return min(max(x, low), high); }
INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index padded(Index count) { return (count + kLanes - 1) & -Index{kLanes}; }

INLINE Vec splat(float x) { return x - Vec{}; }

// Both return `b` when either is NaN, as x86 does.
#if defined(__AVX512F__)
INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(-1, a, b); }
INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(-1, a, b); }
#elif defined(__AVX2__)
INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

INLINE Vec abs(Vec x) { return (Vec)((Ints)x & 0x7fffffff); }

// Whether a <= b in every lane. A NaN fails.
INLINE bool all_at_most(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ) == 0xffff;
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)(a <= b)) == 0xff;
#else
  const Ints holds = a <= b;
  return holds[0] & holds[1] & holds[2] & holds[3];
#endif
}

INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int i = 0; i < kLanes; i++) numbers[i] = i;
  return numbers;
}

// How much of a vector to touch: all of it, or its first `count` lanes. Lanes that are not loaded are zero.
struct Whole {};
struct Part {
  Index count;
};

INLINE Vec load(const float* p, Whole = {}) { return *reinterpret_cast<const UnalignedVec*>(p); }
INLINE void store(float* p, Vec v, Whole = {}) { *reinterpret_cast<UnalignedVec*>(p) = v; }
INLINE Vec keep(Vec v, Whole, float = 0) { return v; }
INLINE Vec keep(Vec v, Part part, float rest = 0) { return lane_numbers() < int(part.count) ? v : splat(rest); }

#if defined(__AVX512F__)
INLINE __mmask16 mask(Part part) { return (1u << part.count) - 1; }
INLINE Vec load(const float* p, Part part) { return _mm512_maskz_loadu_ps(mask(part), p); }
INLINE void store(float* p, Vec v, Part part) { _mm512_mask_storeu_ps(p, mask(part), v); }
#else
INLINE Vec load(const float* p, Part part) {
#ifdef __AVX2__
  return _mm256_maskload_ps(p, (__m256i)(lane_numbers() < int(part.count)));
#else
  const Index n = part.count;
  return n == kLanes ? load(p) : Vec{n > 0 ? p[0] : 0, n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, 0};
#endif
}

// Fewer than all of a vector's lanes, in pieces of halving size: AVX2's masked stores are microcoded on AMD processors.
template <class Element>
INLINE void store_first(Element* p, auto vector, Index count) {
  const Element* lanes = reinterpret_cast<const Element*>(&vector);
  UNROLL for (int size = kLanes / 2; size > 0; size /= 2) {
    const Index done = count & -(2 * size);
    if (count & size) __builtin_memcpy(p + done, lanes + done, size * sizeof(Element));
  }
}
INLINE void store(float* p, Vec v, Part part) { part.count == kLanes ? store(p, v) : store_first(p, v, part.count); }
#endif

// The lanes of a row of `count` floats that remain at `offset`.
INLINE Part lanes_at(Index offset, Index count) { return {min(count - offset, kLanes)}; }

// Calls body(offset, lanes) across `count` floats.
template <class Body>
INLINE void for_vectors(Index count, Body body) {
  Index offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) body(offset, Whole{});
  if (offset < count) body(offset, Part{count - offset});
}

INLINE void fill(float* p, Index count, float value) {
  for_vectors(count, [=](Index i, auto lanes) { store(p + i, splat(value), lanes); });
}

INLINE void accumulate(float* p, Vec v) { store(p, load(p) + v); }

// Interleaves the lower (Half = 0) or upper (Half = 1) halves of two vectors.
template <int Half>
INLINE Vec zip(Vec a, Vec b) {
#define PAIR(i) Half *kLanes / 2 + i, Half *kLanes / 2 + i + kLanes
#if defined(__AVX512F__)
#define ORDER PAIR(0), PAIR(1), PAIR(2), PAIR(3), PAIR(4), PAIR(5), PAIR(6), PAIR(7)
#elif defined(__AVX2__)
#define ORDER PAIR(0), PAIR(1), PAIR(2), PAIR(3)
#else
#define ORDER PAIR(0), PAIR(1)
#endif
#ifdef __clang__
  return __builtin_shufflevector(a, b, ORDER);
#else
  return __builtin_shuffle(a, b, Ints{ORDER});
#endif
#undef ORDER
#undef PAIR
}

using Square = Vec[kLanes];

INLINE void transpose(Square& rows) {
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Square next;
    UNROLL for (int i = 0; i < kLanes / 2; i++) {
      next[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2]);
      next[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2]);
    }
    UNROLL for (int i = 0; i < kLanes; i++) rows[i] = next[i];
  }
}

// Lane i of the result combines all lanes of rows[i]: far cheaper than reducing each row alone. Spoils `rows`.
template <int Count = kLanes, class Combine>
INLINE Vec reduce_each(Square& rows, Combine combine) {
  if constexpr (Count == 1) {
    return rows[0];
  } else {
    UNROLL for (int i = 0; i < Count / 2; i++) {
      rows[i] = combine(zip<0>(rows[i], rows[i + Count / 2]), zip<1>(rows[i], rows[i + Count / 2]));
    }
    return reduce_each<Count / 2>(rows, combine);
  }
}

INLINE Vec sum_each(Square& rows) {
  return reduce_each(rows, [](Vec a, Vec b) INLINED { return a + b; });
}
INLINE Vec max_each(Square& rows) {
  return reduce_each(rows, [](Vec a, Vec b) INLINED { return max(a, b); });
}

// Stops the compiler from turning a walking pointer into a table of offsets, which would spill.
INLINE void advance(const auto*& p, Index step) {
  p += step;
  asm("" : "+r"(p));
}

}  // namespace stereosr::INSTRUCTION_SET
