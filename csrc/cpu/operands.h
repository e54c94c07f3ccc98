// Rows of a map as an operand of a product: in place where they can be, else copied to `scratch` with padded rows.
#pragma once
#include "gemm.h"

namespace stereosr::INSTRUCTION_SET {

[[gnu::noinline]] inline void copy_rows(float* scratch, Map source, Index stride, Index rows, Index columns) {
  with_type(source, [&](const auto* values) INLINED { pad_rows(scratch, values, stride, rows, columns); });
}

INLINE Left as_left(float* scratch, Map source, Index rows, Index depth) {
  if (!source.narrow) return by_rows(elements<float>(source), depth);
  copy_rows(scratch, source, depth, rows, depth);
  return by_rows(scratch, padded(depth));
}

INLINE Right as_right(float* scratch, Map source, Index depth, Index columns) {
  if (!source.narrow && columns % kLanes == 0) return {elements<float>(source), columns, columns};
  copy_rows(scratch, source, columns, depth, columns);
  return {scratch, columns, padded(columns)};
}

INLINE Left as_bf16x2_left(float* scratch, Map source, Index rows, Index depth) {
  if (!kBf16x2) return as_left(scratch, source, rows, depth);
  if (source.narrow && depth % 2 == 0) return by_rows(reinterpret_cast<float*>(elements<BFloat16>(source)), depth / 2);
  copy_rows(scratch, source, depth, rows, depth);
  to_bf16x2_across(scratch, padded(depth), rows, depth);
  return by_rows(scratch, padded(depth));
}

INLINE Right as_bf16x2_right(float* scratch, Map source, Index depth, Index columns) {
  if (!kBf16x2) return as_right(scratch, source, depth, columns);
  copy_rows(scratch, source, columns, depth, columns);
  to_bf16x2_down(scratch, padded(columns), depth, columns);
  return {scratch, columns, padded(columns)};
}

// The transpose of some of a map's channels.
INLINE Left as_bf16x2_columns(float* scratch, Map source, Index stride, Index depth, Index rows) {
  if (!kBf16x2 && !source.narrow) return by_columns(elements<float>(source), stride);
  copy_rows(scratch, source, stride, depth, rows);
  to_bf16x2_down(scratch, padded(rows), depth, rows);
  return by_columns(scratch, padded(rows));
}

}  // namespace stereosr::INSTRUCTION_SET
