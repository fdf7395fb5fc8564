// The RMS norm before a layer of experts, and the router's logits with float32 accuracy.
//
// 16-bit x is exact in TF32. The router's weights times the norm's are split in two TF32 numbers,
// and the norm's scale applies to the sums. A block takes some tokens and some experts, and its
// warps divide K. In each 32 columns lane 4 * g + t reads columns 8t to 8t + 7 of both operands.

#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/math/bits.h"
#include "kernels/moe/cuda/top_k.cuh"
#include "kernels/moe/moe.h"
#include "kernels/norm/weight.cuh"

namespace opkiln::kernels::moe {
namespace {

using cuda::kWarpSize;
using norm::load_norm;
using norm::NormWeight;

constexpr int kOwn = 8;  // columns that a lane reads at once
constexpr int kStep = 4 * kOwn;

struct Tiling {
  int block_experts;
  int expert_tiles;
};

template <class T>
__device__ __forceinline__ void store_normed(const RouterParams& p, int64_t token, int column,
                                             float scale, bool is_real = true) {
  const int64_t at = token * p.width + column;
  const auto given = cuda::Lanes<T, kOwn>::load(static_cast<const T*>(p.x) + at);
  float values[kOwn];
  load_norm<T>(p.norm, column, values);
#pragma unroll
  for (int k = 0; k < kOwn; ++k) values[k] = values[k] * given[k] * scale;
  if (is_real) cuda::Lanes<T, kOwn>::store(static_cast<T*>(p.normed) + at, values);
}

__device__ __forceinline__ void prefetch_row(const void* row, int bytes) {
#pragma unroll 1
  for (int at = threadIdx.x * 128; at < bytes; at += blockDim.x * 128)
    ptx::prefetch_l2(static_cast<const char*>(row) + at);
}

// For one token. A block has one logit, or the norm. It is small enough to start beside a GEMV's
// block, and so to have its weights in L2 by the time that x is ready.
constexpr int kMaxRowWarps = 16;

template <class T>
__global__ void __launch_bounds__(kMaxRowWarps* kWarpSize, 3)
    router_row(const __grid_constant__ RouterParams p, bool warms_up) {
  __shared__ float4 sums[kMaxRowWarps / 2];
  cuda::pdl_trigger();
  const int expert = int(blockIdx.x) - 1;
  const bool is_norm = expert < 0;
  const NormWeight& norm = is_norm ? p.norm : p.router_norm;
  const float* row =
      expert < p.experts ? p.router + int64_t{max(expert, 0)} * p.width : p.shared_gate;
  const T* x = static_cast<const T*>(p.x);
  const float* bias =
      p.bias == nullptr || is_norm || expert == p.experts ? nullptr : p.bias + expert;
  const int norm_bytes = (norm.is_float32 ? 4 : 2) * p.width;
  prefetch_row(row, 4 * p.width);
  if (expert <= 0) prefetch_row(norm.data, norm_bytes);
  if (bias != nullptr && threadIdx.x == 0) ptx::prefetch_l2(bias);
  if (threadIdx.x < kMaxRowWarps / 2) sums[threadIdx.x] = {};
  float* out = expert < p.experts ? p.logits + expert : p.shared_logits;
  const float inverse_width = __fdividef(1, p.width);

  // It first warms up, as rope.cu does.
#pragma unroll 1
  for (bool is_real = !warms_up;; is_real = true) {
    __syncthreads();
    if (is_real) cuda::pdl_wait();
    const float added = bias == nullptr ? 0 : *bias;
    float2 own = {};
#pragma unroll 1
    for (int column = threadIdx.x * kOwn; column < p.width; column += blockDim.x * kOwn) {
      const auto given = cuda::Lanes<T, kOwn>::load(x + column);
      const auto weights = cuda::Lanes<float, kOwn>::load(row + column);
      float values[kOwn];
      load_norm<T>(norm, column, values);
#pragma unroll
      for (int k = 0; k < kOwn; ++k)
        own = {fmaf(given[k], given[k], own.x), fmaf(given[k] * values[k], weights[k], own.y)};
    }
    own = {warp_sum(own.x), warp_sum(own.y)};
    if (threadIdx.x % kWarpSize == 0)
      reinterpret_cast<float2*>(sums)[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    own = {};
#pragma unroll
    for (const float4 two : sums) own = {own.x + (two.x + two.z), own.y + (two.y + two.w)};
    const float scale = rsqrtf(fmaf(own.x, inverse_width, p.epsilon));
    if (!is_norm && threadIdx.x == 0 && is_real) *out = fmaf(own.y, scale, added);
#pragma unroll 1
    for (int column = threadIdx.x * kOwn; is_norm && column < p.width; column += blockDim.x * kOwn)
      store_normed<T>(p, 0, column, scale, is_real);
    if (is_real) return;
  }
}

template <class T, int kM16, int kN8, int kWarps>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    router_logits(const __grid_constant__ RouterParams p, const Tiling tiling) {
  constexpr int kTokens = 16 * kM16;
  __shared__ float sums[kWarps][kTokens][8 * kN8 + 1];  // and last the squares
  const int warp = threadIdx.x / kWarpSize;
  const int quad = threadIdx.x % kWarpSize / 4;
  const int expert_tile = blockIdx.x % tiling.expert_tiles;
  const int first_expert = expert_tile * tiling.block_experts;
  const int experts =
      min(tiling.block_experts, p.experts + (p.shared_gate != nullptr) - first_expert);
  const int64_t first_token = int64_t{blockIdx.x / tiling.expert_tiles} * kTokens;
  const int tokens = min<int>(kTokens, p.tokens - first_token);
  const T* x = static_cast<const T*>(p.x) + first_token * p.width;
  const auto row_of = [&](int own) {
    const int64_t expert = first_expert + own;
    return expert < p.experts ? p.router + expert * p.width : p.shared_gate;
  };
  if (first_token == 0) {
    for (int own = 0; own < experts; ++own) prefetch_row(row_of(own), 4 * p.width);
  }
  if (blockIdx.x == 0) {
    prefetch_row(p.norm.data, (p.norm.is_float32 ? 4 : 2) * p.width);
    prefetch_row(p.router_norm.data, (p.router_norm.is_float32 ? 4 : 2) * p.width);
    if (p.bias != nullptr) prefetch_row(p.bias, 4 * p.experts);
  }
  cuda::pdl_trigger();
  cuda::pdl_wait();

  const int my_expert = first_expert + threadIdx.x % (8 * kN8);
  const float bias = p.bias != nullptr && my_expert < p.experts ? p.bias[my_expert] : 0;
  float acc[kM16][kN8][4] = {};
  float squares[2 * kM16] = {};
#pragma unroll(kN8 == 1 ? 4 : 2)
  for (int column = warp * kStep + threadIdx.x % 4 * kOwn; column < p.width;
       column += kWarps * kStep) {
    cuda::Lanes<T, kOwn> a[2 * kM16];
#pragma unroll
    for (int i = 0; i < 2 * kM16; ++i)
      a[i] = a[i].load(x + int64_t{min(8 * i + quad, tokens - 1)} * p.width + column);
    cuda::Lanes<float, kOwn> b[kN8];
#pragma unroll
    for (int n8 = 0; n8 < kN8; ++n8)
      b[n8] = b[n8].load(row_of(min(8 * n8 + quad, experts - 1)) + column);
    float norm[kOwn];
    load_norm<T>(p.router_norm, column, norm);
#pragma unroll
    for (int k = 0; k < kOwn; k += 2) {
#pragma unroll
      for (int i = 0; i < 2 * kM16; ++i)
        squares[i] = fmaf(a[i][k], a[i][k], fmaf(a[i][k + 1], a[i][k + 1], squares[i]));
#pragma unroll
      for (int n8 = 0; n8 < kN8; ++n8) {
        float high[2], low[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float weight = b[n8][k + i] * norm[k + i];
          high[i] = math::float_of((math::bits_of(weight) + 0x1000) & 0xffffe000);
          low[i] = weight - high[i];
        }
#pragma unroll
        for (int m = 0; m < kM16; ++m) {
          const float four[4] = {a[2 * m][k], a[2 * m + 1][k], a[2 * m][k + 1],
                                 a[2 * m + 1][k + 1]};
          ptx::mma_tf32(acc[m][n8], four, low[0], low[1]);
          ptx::mma_tf32(acc[m][n8], four, high[0], high[1]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kM16; ++i) {
    float* row = sums[warp][8 * i + quad];
#pragma unroll
    for (int j = 0; j < 2 * kN8; ++j)
      row[j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2] = acc[i / 2][j / 2][i % 2 * 2 + j % 2];
    squares[i] += __shfl_xor_sync(cuda::kAllLanes, squares[i], 1);
    squares[i] += __shfl_xor_sync(cuda::kAllLanes, squares[i], 2);
    if (threadIdx.x % 4 == 0) row[8 * kN8] = squares[i];
  }
  __syncthreads();

  const auto total = [&](int token, int column) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) sum += sums[i][token][column];
    return sum;
  };
  const auto scale_of = [&](int token) {
    return rsqrtf(__fdividef(total(token, 8 * kN8), p.width) + p.epsilon);
  };
  for (int token = threadIdx.x / (8 * kN8); token < tokens && my_expert < first_expert + experts;
       token += kWarps * kWarpSize / (8 * kN8)) {
    const float logit = fmaf(total(token, my_expert - first_expert), scale_of(token), bias);
    (my_expert < p.experts ? p.logits[(first_token + token) * p.experts + my_expert]
                           : p.shared_logits[first_token + token]) = logit;
  }
  // The blocks of these tokens divide the columns of the norm. The last warps are the idle ones.
  const int share = ceil_div(p.width / kOwn, tiling.expert_tiles);
  for (int i = kWarps * kWarpSize - 1 - threadIdx.x; i < tokens * share; i += kWarps * kWarpSize) {
    const int token = i / share;
    const int column = (expert_tile * share + i % share) * kOwn;
    if (column < p.width) store_normed<T>(p, first_token + token, column, scale_of(token));
  }
}

template <class T, int kM16, int kN8, int kWarps>
void launch_router(const RouterParams& p, int block_experts, const Gpu& gpu, Stream stream) {
  const Tiling tiling{block_experts,
                      ceil_div(p.experts + (p.shared_gate != nullptr), block_experts)};
  cuda::launch(router_logits<T, kM16, kN8, kWarps>,
               {.action = "gguf_moe",
                .stream = stream,
                .blocks = int64_t{ceil_div(p.tokens, 16 * kM16)} * tiling.expert_tiles,
                .threads = kWarps * kWarpSize,
                .pdl = gpu.pdl},
               p, tiling);
}

}  // namespace

void run_cuda(const RouterParams& p, Stream stream) {
  const Gpu gpu = current_gpu();
  // Tiles are as small as one wave of blocks allows.
  const int64_t rows = int64_t{ceil_div(p.tokens, 16)} * (p.experts + 1);
  const int64_t block_experts = ceil_div<int64_t>(rows, gpu.sms);
  cuda::Floats::dispatch_16_bit(p.dtype, [&]<class T>() {
    if (p.tokens == 1) {
      return cuda::launch(
          router_row<T>,
          {.action = "gguf_moe",
           .stream = stream,
           .blocks = p.experts + 1 + (p.shared_gate != nullptr),
           .threads = min(ceil_div(p.width, kOwn * kWarpSize), kMaxRowWarps) * kWarpSize,
           .pdl = gpu.pdl},
          p, /*warms_up=*/gpu.pdl);
    }
    if (block_experts > 24) return launch_router<T, 2, 4, 8>(p, 32, gpu, stream);
    launch_router<T, 1, 1, 16>(p, min<int>(block_experts, 8), gpu, stream);
  });
}

}  // namespace opkiln::kernels::moe
