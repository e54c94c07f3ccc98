// Loads and stores that convert between a tensor's dtype and float.
#pragma once
#include <platform.cuh>

#include "calls.h"

namespace stereosr::cuda {

constexpr int kWidestAccess = 16;  // bytes

template <class T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
__host__ __device__ constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

// N neighbours that move in one access, or in several of the widest.
template <class T, int N>
struct alignas(smaller<int>(sizeof(T) * N, kWidestAccess)) Pack {
  T lane[N];
};

template <int N, class T>
__device__ __forceinline__ Pack<float, N> load(const T* source) {
  const Pack<T, N> stored = *reinterpret_cast<const Pack<T, N>*>(source);
  Pack<float, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values.lane[i] = static_cast<float>(stored.lane[i]);
  return values;
}

template <int N, class T>
__device__ __forceinline__ void store(T* destination, const Pack<float, N>& values) {
  Pack<T, N> stored;
#pragma unroll
  for (int i = 0; i < N; ++i) stored.lane[i] = static_cast<T>(values.lane[i]);
  *reinterpret_cast<Pack<T, N>*>(destination) = stored;
}

__device__ __forceinline__ float element(const Array& array, int64_t index) {
  if (array.dtype == Dtype::float32) return static_cast<const float*>(array.data)[index];
  if (array.dtype == Dtype::float16) return static_cast<float>(static_cast<const __half*>(array.data)[index]);
  return static_cast<float>(static_cast<const __nv_bfloat16*>(array.data)[index]);
}

template <int N>
__device__ __forceinline__ void store(const Array& array, int64_t index, const Pack<float, N>& values) {
  if (array.dtype == Dtype::float32) return store(static_cast<float*>(array.data) + index, values);
  if (array.dtype == Dtype::float16) return store(static_cast<__half*>(array.data) + index, values);
  store(static_cast<__nv_bfloat16*>(array.data) + index, values);
}

__device__ __forceinline__ Array for_image(const ViewArrays& views, int64_t image, int64_t batch) {
  return 2 * image < batch ? views.left : views.right;
}

// Takes the fastest-running coordinate off a flat index.
template <class T>
__device__ __forceinline__ T split_off(T& index, T size) {
  const T coordinate = index % size;
  index /= size;
  return coordinate;
}

__device__ __forceinline__ int64_t flat_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

}  // namespace stereosr::cuda
