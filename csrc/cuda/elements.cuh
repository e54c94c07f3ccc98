// Loads and stores that convert between a tensor's dtype and float.
#pragma once
#include <cstring>
#include <platform.cuh>
#include <type_traits>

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

// The same as whole words, on their way to or from memory. nvcc would split a Pack's store into one for each lane.
template <class T, int N>
struct Words {
  static constexpr int kBytes = alignof(Pack<T, N>);
  using Small = std::conditional_t<kBytes == 4, uint32_t, uint16_t>;
  using Word = std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint64_t, Small>>;
  Word word[sizeof(T) * N / kBytes];
};

template <int N, class T>
__device__ __forceinline__ Words<T, N> read(const T* source) {
  return *reinterpret_cast<const Words<T, N>*>(source);
}

template <int N, class T>
__device__ __forceinline__ void write(T* destination, const Words<T, N>& words) {
  *reinterpret_cast<Words<T, N>*>(destination) = words;
}

template <int N, class T>
__device__ __forceinline__ Pack<float, N> widen(const Words<T, N>& words) {
  Pack<T, N> stored;
  memcpy(static_cast<void*>(&stored), &words, sizeof stored);
  Pack<float, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values.lane[i] = static_cast<float>(stored.lane[i]);
  return values;
}

// Rounds to T, two halves with one instruction.
template <class T, int N>
__device__ __forceinline__ Words<T, N> narrow(const Pack<float, N>& values) {
  Pack<T, N> stored;
  if constexpr (sizeof(T) == 2 && N > 1) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      if constexpr (std::is_same_v<T, __half>) {
        const auto pair = __floats2half2_rn(values.lane[i], values.lane[i + 1]);
        stored.lane[i] = pair.x, stored.lane[i + 1] = pair.y;
      } else {
        const auto pair = __floats2bfloat162_rn(values.lane[i], values.lane[i + 1]);
        stored.lane[i] = pair.x, stored.lane[i + 1] = pair.y;
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) stored.lane[i] = static_cast<T>(values.lane[i]);
  }
  Words<T, N> words;
  memcpy(&words, &stored, sizeof stored);
  return words;
}

// Calls body(pointer), with the array's own element type.
template <class Body>
__device__ __forceinline__ auto with_data(const Array& array, Body body) {
  if (array.dtype == Dtype::float32) return body(static_cast<float*>(array.data));
  if (array.dtype == Dtype::float16) return body(static_cast<__half*>(array.data));
  return body(static_cast<__nv_bfloat16*>(array.data));
}

__device__ __forceinline__ float element(const Array& array, int64_t index) {
  return with_data(array, [&](const auto* data) { return static_cast<float>(data[index]); });
}

template <int N>
__device__ __forceinline__ void store(const Array& array, int64_t index, const Pack<float, N>& values) {
  with_data(array, [&](auto* data) { write(data + index, narrow<std::decay_t<decltype(*data)>>(values)); });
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
