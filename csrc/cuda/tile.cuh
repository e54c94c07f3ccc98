// A block's share of a K x K stencil. Dilation d makes d x d plain stencils, one on each sub-grid of pixels that lie
// d apart. A tile is 16 x 16 pixels of one sub-grid; a thread takes a 4 x 4 patch of it, for a pair of channels.
#pragma once
#include "elements.cuh"

namespace stereosr::cuda {

using Float2 = Pack<float, 2>;

constexpr int kPatch = 4;
constexpr int kPatchesAcross = 4;
constexpr int kTileSide = kPatch * kPatchesAcross;
constexpr int kGroup = 16;  // channels that a block computes at once; every network's width is a multiple
constexpr int kTileThreads = kPatchesAcross * kPatchesAcross * kGroup / 2;

// How many tiles cover one image.
struct Tiling {
  unsigned column_phases, row_phases, across, down;
};

// A tile's place. Distances are in the image's own pixels, from the tile's first one.
struct Tile {
  int64_t image, offset, row_stride, column_stride;
  int dilation, above, below, left, right;

  __device__ __forceinline__ Tile(const Stencil& s, const Tiling& tiling, unsigned index) : dilation(s.dilation) {
    constexpr int64_t kFar = 1 << 30;
    int64_t x = split_off(index, tiling.column_phases);
    x += int64_t{split_off(index, tiling.across)} * kTileSide * dilation;
    int64_t y = split_off(index, tiling.row_phases);
    y += int64_t{split_off(index, tiling.down)} * kTileSide * dilation;
    image = index;
    offset = ((image * s.height + y) * s.width + x) * s.channels;
    column_stride = s.channels * dilation;
    row_stride = column_stride * s.width;
    above = smaller(y, kFar);
    below = smaller(s.height - y, kFar);
    left = smaller(x, kFar);
    right = smaller(s.width - x, kFar);
  }

  __device__ bool has_row(int row) const { return row * dilation >= -above && row * dilation < below; }
  __device__ bool has_column(int column) const { return column * dilation >= -left && column * dilation < right; }
  __device__ int64_t at(int row, int column) const { return offset + row * row_stride + column * column_stride; }
};

// This thread's patch. A warp is one row of patches, so rows beyond the image cost no arithmetic.
struct Patch {
  int channel, column, row;

  __device__ Patch()
      : channel(threadIdx.x % (kGroup / 2) * 2),
        column(threadIdx.x / (kGroup / 2) % kPatchesAcross * kPatch),
        row(threadIdx.x / (kGroup / 2) / kPatchesAcross * kPatch) {}

  // Calls visit(i, j, the pixel's place in `map`, whether its column is inside the image) for the image's rows.
  template <class T, class Visit>
  __device__ __forceinline__ void for_each_pixel(const Tile& tile, T* map, Visit visit) const {
    T* row_start = map + tile.at(row, column) + channel;
#pragma unroll
    for (int i = 0; i < kPatch; ++i, row_start += tile.row_stride) {
      if ((row + i) * tile.dilation >= tile.below) return;
      T* pixel = row_start;
#pragma unroll
      for (int j = 0; j < kPatch; ++j, pixel += tile.column_stride) {
        visit(i, j, pixel, (column + j) * tile.dilation < tile.right);
      }
    }
  }
};

__device__ __forceinline__ void add_product(Float2& sum, const Float2& a, const Float2& b) {
  sum.lane[0] += a.lane[0] * b.lane[0];
  sum.lane[1] += a.lane[1] * b.lane[1];
}

// A slice of a tile's channels in shared memory, with its halo, and zeros outside the image.
template <class T, int K, int Slice>
class alignas(kWidestAccess) StagedTile {
 public:
  // The values are there after wait().
  __device__ __forceinline__ void fetch(const T* x, const Tile& tile, int64_t first_channel, int64_t channels) {
    constexpr int kWide = kWidestAccess / sizeof(T);
    const int present = smaller<int64_t>(channels - first_channel, Slice);
    if (channels % kWide == 0) {
      copy<kWide>(x + first_channel, tile, present);
    } else {
      copy<2>(x + first_channel, tile, present);
    }
    __pipeline_commit();
  }

  __device__ __forceinline__ void wait() const {
    __pipeline_wait_prior(0);
    __syncthreads();
  }

  // Calls use(input, i, j, ky, kx) wherever tap (ky, kx) of the patch's pixel (i, j) reads `input`. Each input is
  // loaded once and serves up to 16 pixels from a register.
  template <class Use>
  __device__ __forceinline__ void for_each_product(const Patch& patch, int group, Use use) const {
    const T* corner = values_ + index(patch.row, patch.column) + group + patch.channel;
#pragma unroll
    for (int row = 0; row < kPatch + K - 1; ++row) {
      Float2 inputs[kPatch + K - 1];
#pragma unroll
      for (int j = 0; j < kPatch + K - 1; ++j) inputs[j] = widen(read<2>(corner + index(row, j)));
#pragma unroll
      for (int i = 0; i < kPatch; ++i) {
        if (row < i || row - i >= K) continue;
#pragma unroll
        for (int kx = 0; kx < K; ++kx) {
#pragma unroll
          for (int j = 0; j < kPatch; ++j) use(inputs[j + kx], i, j, row - i, kx);
        }
      }
    }
  }

 private:
  static constexpr int kSide = kTileSide + K - 1;
  // A gap after every fourth pixel puts a warp's four patches in different banks.
  static constexpr int kPitch = kSide * Slice + (kSide - 1) / kPatch * kGroup;

  __device__ static constexpr int index(int row, int column) {
    return row * kPitch + column * Slice + column / kPatch * kGroup;
  }

  template <int N>
  __device__ __forceinline__ void copy(const T* x, const Tile& tile, int present) {
#pragma unroll 1
    for (int strip = threadIdx.x; strip < kSide * Slice / N; strip += kTileThreads) {
      const int column = strip / (Slice / N), channel = strip % (Slice / N) * N;
      const bool inside = channel < present && tile.has_column(column - K / 2);
      int64_t source = tile.at(-(K / 2), column - K / 2) + channel;
      T* destination = values_ + index(0, column) + channel;
#pragma unroll 2
      for (int row = -(K / 2); row < kTileSide + K / 2; ++row, source += tile.row_stride, destination += kPitch) {
        if (inside && tile.has_row(row)) {
          __pipeline_memcpy_async(destination, x + source, N * sizeof(T));
        } else {
          write(destination, Words<T, N>{});
        }
      }
    }
  }

  T values_[kSide * kPitch];
};

}  // namespace stereosr::cuda
