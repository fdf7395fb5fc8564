// An RMS norm of bfloat16 x fused into the GEMV, which saves a launch.
//
// The norm's weight goes into x as a warp takes up its K tile. The norm's scale is one number for
// each row, so it can wait until the row's squares are all added up, and goes into the epilogue.
#pragma once

#include "kernels/cuda/ptx/arithmetic.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/gguf/cuda/gemv/a_operand.cuh"
#include "kernels/gguf/plan/plan.h"
#include "kernels/norm/rms_norm.h"

namespace opkiln::kernels::gguf {

__device__ __forceinline__ float2 add(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

class FusedRmsNorm {
 public:
  static constexpr int kK16Count = kTileK / kK16;
  using KTile = uint2[kK16Count];  // a lane's share, as the tensor cores' B operand

  __device__ explicit FusedRmsNorm(uint8_t* shared)
      : squares_(reinterpret_cast<float*>(shared + GemvPlan::kBarrierBytes)) {}

  // The norm's weights for one K tile, spread over a warp to spare its registers.
  class Weights {
   public:
    template <Share kShare>
    __device__ __forceinline__ void load(const GemmParams& p, int column) {
      const int first = column + threadIdx.x % cuda::kWarpSize / 4 * 2 * kK16;
      if (first >= p.weight.columns) return;  // Every row is whole pairs of k16s.
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (p.has_float32_norm) [[unlikely]] {
          const auto four =
              XShare<kShare, uint2>::load(static_cast<const float*>(p.norm_weight) + first, i);
          two_k16_[i] = four.first;
          rest_[i] = four.second;
        } else {
          two_k16_[i] =
              load_16_bit_share<kShare>(static_cast<const uint16_t*>(p.norm_weight) + first, i);
        }
      }
    }

    // A float32 weight becomes the sum of two bfloat16s, so x is still rounded only once.
    __device__ __forceinline__ void split() {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 first = split_pair(two_k16_[i]);
        const uint2 second = split_pair(rest_[i]);
        two_k16_[i] = {first.x, second.x};
        rest_[i] = {first.y, second.y};
      }
    }

    // A lane's x is zero outside its `Mma::kOwnK16` k16s, so any weights will do there.
    template <class Mma, bool kIsSplit>
    __device__ __forceinline__ void apply(KTile& x) const {
#pragma unroll
      for (int i = 0; i < Mma::kOwnK16; ++i) {
        const int owner = (Mma::first_own_k16() + i) / 2 * 4 + threadIdx.x % 4;
        const auto of_owner = [&](uint2 own) {
          return uint2{__shfl_sync(cuda::kAllLanes, own.x, owner),
                       __shfl_sync(cuda::kAllLanes, own.y, owner)};
        };
        const uint2 weights = of_owner(two_k16_[i % 2]);
        const uint2 rest = kIsSplit ? of_owner(rest_[i % 2]) : uint2{};
#pragma unroll
        for (int k16 = i; k16 < kK16Count; k16 += Mma::kOwnK16) {
          x[k16] = {times<kIsSplit>(x[k16].x, weights.x, rest.x),
                    times<kIsSplit>(x[k16].y, weights.y, rest.y)};
        }
      }
    }

   private:
    __device__ static uint2 split_pair(uint2 floats) {
      const auto rest = [](uint32_t bits) {
        return math::float_of(bits) - math::float_of(bits & 0xffff0000);
      };
      return {__byte_perm(floats.x, floats.y, 0x7632),
              cuda::pack_half2<__nv_bfloat16>(rest(floats.x), rest(floats.y))};
    }

    uint2 two_k16_[2] = {};
    uint2 rest_[2] = {};
  };

  // Before a block barrier.
  __device__ void clear() const {
    for (int i = threadIdx.x; i < GemvPlan::kSquaresBytes / 16; i += blockDim.x)
      reinterpret_cast<float4*>(squares_)[i] = {};
  }

  // The squares are the diagonal of x's product with itself. `Mma` says which of the product's
  // columns make up a row of x.
  template <class Mma>
  __device__ __forceinline__ void add_squares(const KTile& x, int k_tile, int n8) const {
    float d[2][4] = {};
#pragma unroll
    for (int k16 = 0; k16 < kK16Count; ++k16)
      ptx::mma<__nv_bfloat16>(d[k16 % 2], {x[k16].x, 0, x[k16].y, 0}, x[k16].x, x[k16].y);
    const int lane = threadIdx.x % cuda::kWarpSize;
    const float diagonal = lane / 4 % 2 == 0 ? d[0][0] + d[1][0] : d[0][1] + d[1][1];
    float sum = 0;
#pragma unroll
    for (int part = 0; part < Mma::kColumnsPerRow; ++part) {
      const int column = Mma::column_of(lane % 8, part);
      sum += __shfl_sync(cuda::kAllLanes, diagonal, 4 * column + column / 2);
    }
    if (lane < 8) squares_[(4 * n8 + lane / 2) * kPairPitch + 2 * k_tile + lane % 2] += sum;
  }

  // Each K tile's squares of a pair of rows of x.
  __device__ const float4* column(int pair) const {
    return reinterpret_cast<const float4*>(squares_ + pair * kPairPitch);
  }

  __device__ __forceinline__ static float2 total(const float4* column) {
    float4 acc = column[0];
#pragma unroll
    for (int i = 1; i < kPairPitch / 4; ++i) {
      const float4 more = column[i];
      acc = {acc.x + more.x, acc.y + more.y, acc.z + more.z, acc.w + more.w};
    }
    return {acc.x + acc.z, acc.y + acc.w};
  }

  __device__ __forceinline__ static float2 scales(const GemmParams& p, float2 squares) {
    const float inverse_width = ptx::rcp_approx_ftz(int(p.weight.columns));
    return {norm::RmsFactors<float>(squares.x, 0, inverse_width, p.epsilon).scale,
            norm::RmsFactors<float>(squares.y, 0, inverse_width, p.epsilon).scale};
  }

 private:
  static constexpr int kPairPitch = 2 * GemvPlan::max_warps(2, 1, true);
  static_assert(8 * kPairPitch * sizeof(float) == GemvPlan::kSquaresBytes);

  template <bool kIsSplit>
  __device__ static uint32_t times(uint32_t x, uint32_t weights, uint32_t rest) {
    const auto pair = [](uint32_t bits) { return reinterpret_cast<__nv_bfloat162&>(bits); };
    const __nv_bfloat162 product =
        kIsSplit ? __hfma2(pair(x), pair(weights), __hmul2(pair(x), pair(rest)))
                 : __hmul2(pair(x), pair(weights));
    return reinterpret_cast<const uint32_t&>(product);
  }

  float* squares_;  // for each K tile of a phase and each row of x
};

}  // namespace opkiln::kernels::gguf
