// A warp's two products, on tiles as loader.cuh lays them out and with results as softmax.cuh takes
// them. The warp has kBands bands of 16 rows from `first_row`, and kKeys keys from `first_key`. Of
// V it has kColumns, and `v` is the start of the first.
#pragma once

#include "kernels/attention/cuda/loader.cuh"
#include "kernels/attention/cuda/softmax.cuh"
#include "kernels/cuda/ptx/mma.cuh"

namespace opkiln::kernels::attention {

// On tensor cores.
template <class T, int kDim, int kTileRows, int kTileKeys, int kBands, int kKeys, int kColumns>
struct WarpMma {
  using Scores = float[kBands][kKeys / 2];
  using Accumulators = float[kBands][kColumns / 2];

  __device__ __forceinline__ static void add_scores(Scores& scores, const uint8_t* q, int first_row,
                                                    const uint8_t* k, int first_key) {
    const int lane = threadIdx.x % cuda::kWarpSize;
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t a[kBands][4];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        ptx::ldmatrix_x4(a[band],
                         address<kTileRows>(q, first_row + 16 * band, lane % 16, step, lane / 16));
      }
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t b[4];
        ptx::ldmatrix_x4(b, address<kTileKeys>(k, first_key + key, lane / 16 * 8 + lane % 8, step,
                                               lane / 8 % 2));
#pragma unroll
        for (int band = 0; band < kBands; ++band) multiply(scores[band] + key / 2, a[band], b);
      }
    }
  }

  __device__ __forceinline__ static void add_values(Accumulators& acc, const Scores& weights,
                                                    const uint8_t* v, int first_key) {
    const int lane = threadIdx.x % cuda::kWarpSize;
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t a[kBands][4];
#pragma unroll
      for (int band = 0; band < kBands; ++band)
        pack_probabilities<T>(a[band], weights[band] + key / 2);
#pragma unroll
      for (int step = 0; step < kColumns / 16; ++step) {
        uint32_t b[4];
        ptx::ldmatrix_x4_trans(b,
                               address<kTileKeys>(v, first_key + key, lane % 16, step, lane / 16));
#pragma unroll
        for (int band = 0; band < kBands; ++band) multiply(acc[band] + 8 * step, a[band], b);
      }
    }
  }

 private:
  // Of a piece of the 16 x 16 square that starts at row `first` and column 16 * step.
  template <int kRows>
  __device__ __forceinline__ static uint32_t address(const uint8_t* tile, int first, int row,
                                                     int step, int piece) {
    return ptx::shared_address(tile) + step / 4 * kRows * cuda::kSmemTileRowBytes +
           first * cuda::kSmemTileRowBytes + cuda::swizzled(row, step % 4 * 2 + piece);
  }

  __device__ __forceinline__ static void multiply(float* d, const uint32_t (&a)[4],
                                                  const uint32_t (&b)[4]) {
    ptx::mma<T>(d, a, b[0], b[1]);
    ptx::mma<T>(d + 4, a, b[2], b[3]);
  }
};

// In plain float32. Both add up short runs first, so that few roundings are of the size of a whole
// sum.
template <int kDim, int kTileRows, int kTileKeys, int kKeys, int kColumns>
struct WarpMma<float, kDim, kTileRows, kTileKeys, 1, kKeys, kColumns> {
  using Scores = float[1][kKeys / 2];
  using Accumulators = float[1][kColumns / 2];

  __device__ __forceinline__ static void add_scores(Scores& scores, const uint8_t* q, int first_row,
                                                    const uint8_t* k, int first_key) {
#pragma unroll 2
    for (int piece = 0; piece < kDim / 4; ++piece) {
      const float4 queries[2] = {read<float4, kTileRows>(q, first_row + row_of_half(0), 4 * piece),
                                 read<float4, kTileRows>(q, first_row + row_of_half(1), 4 * piece)};
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const float4 a = queries[half_of(i)];
        const float4 b =
            read<float4, kTileKeys>(k, first_key + key_of(i, threadIdx.x % 4), 4 * piece);
        scores[0][i] += fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w)));
      }
    }
  }

  __device__ __forceinline__ static void add_values(Accumulators& acc, const Scores& weights,
                                                    const uint8_t* v, int first_key) {
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {
      float owned[kKeys / 2];
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i)
        owned[i] = __shfl_sync(cuda::kAllLanes, weights[0][i], owner, 4);
#pragma unroll
      for (int n8 = 0; n8 < kColumns / 8; ++n8) {
        float run[4] = {};
#pragma unroll
        for (int i = 0; i < kKeys / 2; ++i) {
          const float2 value = read<float2, kTileKeys>(v, first_key + key_of(i, owner),
                                                       8 * n8 + threadIdx.x % 4 * 2);
          run[2 * half_of(i)] += owned[i] * value.x;
          run[2 * half_of(i) + 1] += owned[i] * value.y;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) acc[0][4 * n8 + i] += run[i];
      }
    }
  }

 private:
  __device__ static int key_of(int i, int lane) { return offset_of(i) + 2 * lane; }

  template <class Vector, int kRows>
  __device__ __forceinline__ static Vector read(const uint8_t* tile, int row, unsigned column) {
    return *reinterpret_cast<const Vector*>(tile + place_in_tile<kRows>(row, column / 4) +
                                            column % 4 * 4);
  }
};

}  // namespace opkiln::kernels::attention
