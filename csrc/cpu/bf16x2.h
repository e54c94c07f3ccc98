// Matmuls on bfloat16 dot-product instructions, which take two steps of the depth at once. A bf16x2 holds the two
// values in the room of one float, so a converted operand keeps its strides and has half the depth. Only a build with
// BF16X2_MATMULS has them; in any other, converting leaves an operand as it is.
#pragma once
#include "maps.h"

#if defined(BF16X2_MATMULS) && defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace stereosr::INSTRUCTION_SET {

#ifdef BF16X2_MATMULS
constexpr bool kBf16x2 = true;
#else
constexpr bool kBf16x2 = false;
#endif

// sums + the dot product of one bf16x2 with each lane's.
INLINE Vec dot_bf16x2(Vec sums, const float* broadcast, Vec right) {
  uint32_t bits;
  __builtin_memcpy(&bits, broadcast, sizeof bits);
  const Bits left = Bits{} + bits;
#if defined(BF16X2_MATMULS) && defined(__AVX512BF16__)
  // Clang 16 and 17 can crash on the intrinsic (llvm/llvm-project, issue 68117).
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
  return sums;
#elif defined(BF16X2_MATMULS) && defined(__aarch64__)
  return vbfdotq_f32(sums, (bfloat16x8_t)left, (bfloat16x8_t)right);
#else
  return sums + (Vec)(left << 16) * (Vec)((Bits)right << 16) + (Vec)(left >> 16 << 16) * (Vec)((Bits)right >> 16 << 16);
#endif
}

INLINE Vec make_bf16x2(Vec first, Vec second) {
#if defined(__AVX512BF16__)
  const Ints order = lane_numbers() * 0x10001 + (kLanes << 16);
  return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(second, first));
#else
  return (Vec)(nearest_bfloat16(first) | nearest_bfloat16(second) << 16);
#endif
}

// Converts a matrix whose depth runs down its padded rows.
INLINE void to_bf16x2_down(float* target, const float* source, Index stride, Index depth, Index columns) {
  for (Index k = 0; kBf16x2 && k < depth; k += 2) {
    for (Index c = 0; c < columns; c += kLanes) {
      const float* first = source + k * stride + c;
      store(target + k / 2 * stride + c, make_bf16x2(load(first), k + 1 < depth ? load(first + stride) : Vec{}));
    }
  }
}

INLINE void to_bf16x2_down(float* data, Index stride, Index depth, Index columns) {
  to_bf16x2_down(data, data, stride, depth, columns);
}

// Converts, in place, a matrix whose depth runs along its padded rows.
INLINE void to_bf16x2_across(float* data, Index stride, Index rows, Index depth) {
  for (Index row = 0; kBf16x2 && row < rows; row++) {
    float* values = data + row * stride;
    for_vectors(depth, [=](Index k, auto lanes)
                           INLINED { store(reinterpret_cast<BFloat16*>(values) + k, keep(load(values + k), lanes)); });
  }
}

}  // namespace stereosr::INSTRUCTION_SET
