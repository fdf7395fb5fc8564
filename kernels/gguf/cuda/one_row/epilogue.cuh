// The warp that turns the one-row GEMV's sums into results, a tile at a time. A quad has a pair of
// rows, and each of its lanes the sums of four warps. The norm's scale, and each tile's scales and
// biases, are ready before the sums are.
#pragma once

#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/gguf/cuda/epilogue.cuh"
#include "kernels/gguf/cuda/one_row/block.cuh"
#include "kernels/moe/cuda/top_k.cuh"
#include "kernels/norm/rms_norm.h"

namespace opkiln::kernels::gguf {

template <class T>
__device__ __forceinline__ float norm_scale(const OneRowPlan& p) {
  constexpr int kLanes = cuda::Pack<T>::kSize;
  constexpr int kAtOnce = 8;
  float squares[2] = {};
#pragma unroll 1
  for (int first = threadIdx.x % cuda::kWarpSize * kLanes; first < p.columns;
       first += kAtOnce * kTileK) {
    cuda::Lanes<T, kLanes> x[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kTileK < p.columns)
        x[i] = x[i].load(static_cast<const T*>(p.x) + first + i * kTileK);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kLanes; ++i) {
      const float value = x[i / kLanes][i % kLanes];
      squares[i % 2] = fmaf(value, value, squares[i % 2]);
    }
  }
  return norm::RmsFactors<float>(moe::warp_sum(squares[0] + squares[1]), 0,
                                 ptx::rcp_approx_ftz(p.columns), p.epsilon)
      .scale;
}

// The scales of a pair, and then its biases.
template <class T>
__device__ __forceinline__ float4 load_affine(const OneRowPart& part, const void* residual,
                                              int expert, int pair) {
  const int64_t at = (int64_t{expert} * part.pairs + pair) * part.pair_step;
  float4 affine = {1, 1, 0, 0};
  if (part.scale[0] != nullptr) {
    affine.x = part.scale[0][at];
    affine.y = part.scale[1][at];
  }
  if (part.bias[0] != nullptr) {
    affine.z = static_cast<const T*>(part.bias[0])[at];
    affine.w = static_cast<const T*>(part.bias[1])[at];
  }
  if (residual != nullptr) {
    affine.z += float(static_cast<const T*>(residual)[at]);
    affine.w += float(static_cast<const T*>(residual)[at + 1]);
  }
  return affine;
}

template <class T>
__device__ __forceinline__ void store_rows(const OneRowBlock& block, uint8_t* shared, int expert) {
  const OneRowPlan& p = block.p;
  const OneRowPart& part = block.part();
  const int quad = threadIdx.x % cuda::kWarpSize / 4;
  const int quarter = threadIdx.x % 4;
  const uint32_t start = kept(ptx::shared_address(shared));
  const uint32_t sums =
      kept(start + sizeof(OneRowBarriers) + quad * OneRowPlan::kPairSumBytes + quarter * 32);
  const void* residual = p.mode == OneRowMode::kDense ? p.residual : nullptr;
  // In a sum of experts the consumers have applied them.
  const auto affine_of = [&](int pair) {
    return block.is_sum() ? float4{1, 1, 0, 0}
                          : load_affine<T>(part, residual, expert,
                                           block.first_pair + min(pair, block.pairs - 1));
  };
  cuda::pdl_wait();
  float4 next = affine_of(quad);
  float factor = 1;
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    if (p.norm_weight != nullptr) factor = norm_scale<T>(p);
  }
  const int width = p.is_gated ? 1 : 2;
  T* out =
      static_cast<T*>(part.out) + (block.rank * part.pairs + block.first_pair) * width + quarter;
  const int stored = kept(quarter < width ? block.pairs : 0);
  const bool is_upper = kept(quarter == 0);
#pragma unroll 1
  for (int pair = quad, tile = 0; 8 * tile < block.pairs; pair += 8, ++tile) {
    const float4 affine = next;
    next = affine_of(pair + 8);
    shared_at<OneRowBarriers>(start)->done[tile].wait(0);
    const float4* own = shared_at<float4>(sums + tile * OneRowPlan::kTileSumBytes);
    const float4 first = own[0];
    const float4 second = own[1];
    float2 total = {first.x + first.z + (second.x + second.z),
                    first.y + first.w + (second.y + second.w)};
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      total.x += __shfl_xor_sync(cuda::kAllLanes, total.x, distance);
      total.y += __shfl_xor_sync(cuda::kAllLanes, total.y, distance);
    }
    const float upper = fmaf(total.x, affine.x * factor, affine.z);
    const float lower = fmaf(total.y, affine.y * factor, affine.w);
    const float value = p.is_gated ? gate_for<T>(upper, lower, p.gate) : is_upper ? upper : lower;
    if (pair < stored) out[pair * width] = T(value);
  }
}

}  // namespace opkiln::kernels::gguf
