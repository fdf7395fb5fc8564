// What mma.cuh does for a warp's 16 rows and 16 or 32 keys in decode, on tiles of float8 bytes.
//
// One instruction makes two float16 values of them, so the products are in float16 whatever the
// queries are. Those become A operands in their tile's place, each row times a power of two that
// suits float16's range. Of 16 bytes in a row, ldmatrix gives lane 4 * g + t four neighbours, so
// both orders are permuted:
//
//   scores   its k slots are columns 4t to 4t + 3 of Q and K
//   values   the two n8 tiles are the even columns and the odd ones
#pragma once

#include "kernels/attention/cuda/loader.cuh"
#include "kernels/attention/cuda/softmax.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/math/bits.h"

namespace opkiln::kernels::attention {

template <class T, int kDim, int kTileKeys, int kKeys>
class Float8Mma {
 public:
  using Scores = float[1][kKeys / 2];
  using Accumulators = float[1][kDim / 2];

  // By the whole block, between two of its barriers.
  __device__ __forceinline__ void take_queries(uint8_t* tile) {
    uint32_t queries[kSteps][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint2 fours[kSteps];
      float largest = 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int piece = 2 * step + threadIdx.x % 4 / 2;
        fours[step] = *reinterpret_cast<const uint2*>(
            tile + place_in_tile<16>(row_of_half(half), piece) + threadIdx.x % 2 * 8);
        const auto larger =
            __hmax2(__habs2(pair_of(fours[step].x)), __habs2(pair_of(fours[step].y)));
        largest = fmaxf(largest, __hmax(larger.x, larger.y));
      }
      largest = across_row(largest, [](float a, float b) { return fmaxf(a, b); });
      const int shift =
          std::is_same_v<T, __half> ? 0 : min(127 + 14 - int(math::bits_of(largest) >> 23), 126);
      const float factor = math::power_of_two(shift);
      inverses_[half] = math::power_of_two(-shift);
      const auto scaled = [&](uint32_t bits) {
        return cuda::pack_half2<__half>(factor * float(pair_of(bits).x),
                                        factor * float(pair_of(bits).y));
      };
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        queries[step][half] = scaled(fours[step].x);
        queries[step][half + 2] = scaled(fours[step].y);
      }
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kSteps && threadIdx.x < cuda::kWarpSize; ++step) {
      const auto [a, b, c, d] = queries[step];
      reinterpret_cast<uint4*>(tile)[step * cuda::kWarpSize + threadIdx.x] = {a, b, c, d};
    }
  }

  __device__ __forceinline__ void add_scores(Scores& scores, const uint8_t* q, int /*first_row*/,
                                             const uint8_t* k, int first_key) const {
    constexpr int kN8Tiles = kKeys / 8;
    float chains[4][4] = {};  // four, to hide their latency
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      const uint4* own = reinterpret_cast<const uint4*>(q) + threadIdx.x % cuda::kWarpSize;
      const uint4 two[] = {own[step * cuda::kWarpSize], own[(step + 1) * cuda::kWarpSize]};
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t b[4];
        ptx::ldmatrix_x4(b, address(k, first_key + key, step));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint4 a = two[i / 2];
          ptx::mma<__half>(chains[(i / 2 * kN8Tiles + key / 8 + i % 2) % 4], {a.x, a.y, a.z, a.w},
                           widened(b[i], false), widened(b[i], true));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      float sum = chains[i / 4][i % 4];
      if constexpr (kN8Tiles == 2) sum += chains[i / 4 + 2][i % 4];
      scores[0][i] = sum * inverses_[half_of(i)];
    }
  }

  __device__ __forceinline__ static void add_values(Accumulators& acc, const Scores& weights,
                                                    const uint8_t* v, int first_key) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t a[4];
      pack_probabilities<__half>(a, weights[0] + key / 2);
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        uint32_t b[4];
        ptx::ldmatrix_x4_trans(b, address(v, first_key + key, step));
#pragma unroll
        for (uint32_t& bytes : b) bytes = __byte_perm(bytes, 0, 0x3120);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          ptx::mma<__half>(acc[0] + 8 * step + 4 * i, a, widened(b[i / 2 * 2], i % 2),
                           widened(b[i / 2 * 2 + 1], i % 2));
        }
      }
    }
  }

  // To the layout of softmax.cuh.
  __device__ __forceinline__ static void put_in_order(float (&acc)[kDim / 2]) {
#pragma unroll
    for (int first = 0; first < kDim / 2; first += 8) {
      float ordered[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* two = acc + first + i % 2 * 4 + 2 * half_of(i);
        const int owner = i / 4 * 2 + threadIdx.x % 4 / 2;
        const float low = __shfl_sync(cuda::kAllLanes, two[0], owner, 4);
        const float high = __shfl_sync(cuda::kAllLanes, two[1], owner, 4);
        ordered[i] = threadIdx.x % 2 == 0 ? low : high;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) acc[first + i] = ordered[i];
    }
  }

 private:
  static constexpr int kSteps = kDim / 16;

  __device__ static cuda::Half2<T> pair_of(uint32_t bits) {
    return reinterpret_cast<const cuda::Half2<T>&>(bits);
  }
  __device__ static uint32_t widened(uint32_t four, bool is_high) {
    const __half2 pair = cuda::from_float8(four, is_high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
  // Of the 16 keys' pieces `step` and `step + 1`.
  __device__ static uint32_t address(const uint8_t* tile, int first_key, int step) {
    const int lane = threadIdx.x % cuda::kWarpSize;
    return ptx::shared_address(tile) +
           (step / 8 * kTileKeys + first_key) * cuda::kSmemTileRowBytes +
           cuda::swizzled(lane % 16, step % 8 + lane / 16);
  }

  float inverses_[2];
};

}  // namespace opkiln::kernels::attention
