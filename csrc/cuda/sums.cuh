// Sums along the middle axis of an outer x length x inner array, in float. N divides inner.
#pragma once
#include "elements.cuh"

namespace stereosr::cuda {

constexpr int kSumThreads = 256;

template <int N>
__device__ __forceinline__ void add_scaled(Pack<float, N>& sum, const Pack<float, N>& values, float scale) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum.lane[i] += scale * values.lane[i];
}

// The sum of rows begin, begin + step, ... below end.
template <int N, class T>
__device__ __forceinline__ Pack<float, N> sum_rows(const T* x, int64_t inner, int64_t begin, int64_t end, int step) {
  constexpr int kInFlight = 4;
  Pack<float, N> sum = {};
#pragma unroll 1
  for (int64_t row = begin; row < end; row += kInFlight * step) {
    Words<T, N> rows[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (row + i * step < end) rows[i] = read<N>(x + (row + i * step) * inner);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) add_scaled(sum, widen(rows[i]), 1.f);
  }
  return sum;
}

// Subtraction cannot take a NaN or an infinity out of a sum again, nor bring back what a huge value rounded away.
template <int N>
__device__ __forceinline__ bool survives_removal(const Pack<float, N>& sum, const Pack<float, N>& removed) {
  constexpr float kMostCancellation = 4096;
  bool sound = true;
#pragma unroll
  for (int i = 0; i < N; ++i) sound &= fabsf(removed.lane[i]) * (1 / kMostCancellation) <= fabsf(sum.lane[i]);
  return sound;
}

// A thread slides the window over one run of outputs. Starting each run afresh bounds the rounding drift.
template <class T, int N>
__global__ void __launch_bounds__(kSumThreads, 2)
    box_mean_window_sums_kernel(const AxisSums a, const int64_t run, const int64_t runs) {
  constexpr int kInFlight = 4;
  int64_t outer = flat_thread();
  const int64_t lane = split_off(outer, a.inner / N) * N, begin = split_off(outer, runs) * run;
  if (outer >= a.outer) return;
  const int64_t end = smaller(begin + run, a.count), reach = a.length - a.count;
  const T* x = static_cast<const T*>(a.x.data) + outer * a.length * a.inner + lane;
  Pack<float, N> sum;
  bool sound = false;
#pragma unroll 1
  for (int64_t row = begin; row < end;) {
    if (!sound) sum = sum_rows<N>(x, a.inner, row, row + reach, 1);
    sound = true;
    // All loads come before the stores, which the compiler may not move them past.
    Words<T, N> entering[kInFlight], leaving[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const T* first = x + smaller(row + i, end - 1) * a.inner;
      leaving[i] = read<N>(first);
      entering[i] = read<N>(first + reach * a.inner);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (!sound || row == end) continue;
      add_scaled(sum, widen(entering[i]), 1.f);
      Pack<float, N> scaled = {};
      add_scaled(scaled, sum, a.scale);
      store(a.out, (outer * a.count + row++) * a.inner + lane, scaled);
      add_scaled(sum, widen(leaving[i]), -1.f);
      sound = survives_removal(sum, widen(leaving[i]));
    }
  }
}

// A block sums one part, for `lanes` packs of the inner axis. Its threads take the part's rows in turn.
template <class T, int N>
__global__ void __launch_bounds__(kSumThreads, 4)
    box_mean_part_sums_kernel(const AxisSums a, const int lanes, const int64_t part_length) {
  __shared__ Pack<float, N> exchange[kSumThreads];
  unsigned outer = blockIdx.x;
  const unsigned slices = ceil_div<int64_t>(a.inner / N, lanes);
  const int64_t first = int64_t{split_off(outer, slices)} * lanes * N, part = split_off<unsigned>(outer, a.count);
  const int present = smaller<int64_t>(a.inner - first, lanes * N), turns = kSumThreads / lanes;
  const int thread = threadIdx.x, lane = thread % lanes * N, turn = thread / lanes;
  if (lane < present && turn < turns) {
    const T* x = static_cast<const T*>(a.x.data) + outer * a.length * a.inner + first + lane;
    const int64_t begin = part * part_length;
    exchange[thread] = sum_rows<N>(x, a.inner, begin + turn, smaller(begin + part_length, a.length), turns);
  }
  __syncthreads();
  if (thread >= present) return;
  float sum = 0;
  for (int i = 0; i < turns; ++i) sum += exchange[i * lanes + thread / N].lane[thread % N];
  store(a.out, (outer * a.count + part) * a.inner + first + thread, Pack<float, 1>{sum * a.scale});
}

}  // namespace stereosr::cuda
