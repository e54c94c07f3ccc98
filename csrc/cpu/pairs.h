// Products on bfloat16 dot-product instructions, which take two steps of the depth at once. A *pair* holds the two
// values in the place of one float, so a paired operand keeps its strides and has half the depth. Only a build with
// PAIRED_PRODUCTS has them; in any other, pairing leaves an operand as it is.
#pragma once
#include "maps.h"

#if defined(PAIRED_PRODUCTS) && defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace stereosr::INSTRUCTION_SET {

#ifdef PAIRED_PRODUCTS
constexpr bool kPaired = true;
#else
constexpr bool kPaired = false;
#endif

// sums + the dot product of one pair with each lane's pair.
INLINE Vec add_pairs(Vec sums, const float* pair, Vec pairs) {
  uint32_t bits;
  __builtin_memcpy(&bits, pair, sizeof bits);
  const Bits left = Bits{} + bits;
#if defined(PAIRED_PRODUCTS) && defined(__AVX512BF16__)
  // Clang 16 and 17 can crash on the intrinsic (llvm/llvm-project, issue 68117).
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(pairs));
  return sums;
#elif defined(PAIRED_PRODUCTS) && defined(__aarch64__)
  return vbfdotq_f32(sums, (bfloat16x8_t)left, (bfloat16x8_t)pairs);
#else
  return sums + (Vec)(left << 16) * (Vec)((Bits)pairs << 16) + (Vec)(left >> 16 << 16) * (Vec)((Bits)pairs >> 16 << 16);
#endif
}

INLINE Vec pair_lanes(Vec first, Vec second) {
#if defined(__AVX512BF16__)
  const Ints order = lane_numbers() * 0x10001 + (kLanes << 16);
  return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(second, first));
#else
  return (Vec)(nearest_bfloat16(first) | nearest_bfloat16(second) << 16);
#endif
}

// Pairs a matrix whose depth runs down its padded rows.
INLINE void pair_down(float* target, const float* source, Index stride, Index depth, Index columns) {
  for (Index k = 0; kPaired && k < depth; k += 2) {
    for (Index c = 0; c < columns; c += kLanes) {
      const float* first = source + k * stride + c;
      store(target + k / 2 * stride + c, pair_lanes(load(first), k + 1 < depth ? load(first + stride) : Vec{}));
    }
  }
}

INLINE void pair_down(float* data, Index stride, Index depth, Index columns) {
  pair_down(data, data, stride, depth, columns);
}

// Pairs, in place, a matrix whose depth runs along its padded rows.
INLINE void pair_across(float* data, Index stride, Index rows, Index depth) {
  for (Index row = 0; kPaired && row < rows; row++) {
    float* values = data + row * stride;
    for_vectors(depth, [=](Index k, auto lanes)
                           INLINED { store(reinterpret_cast<BFloat16*>(values) + k, keep(load(values + k), lanes)); });
  }
}

}  // namespace stereosr::INSTRUCTION_SET
