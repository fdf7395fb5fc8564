// An RMS norm of bfloat16 x inside mainloop.cuh, which saves a launch before the product.
//
// The norm's weight goes into x as a warp takes up its span. The norm's scale is one number for
// each row, so it can wait until the row's squares are all added up, and goes into the results.
#pragma once

#include "kernels/cuda/ptx/arithmetic.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/gguf/plan/plan.h"
#include "kernels/gguf/cuda/reader.cuh"
#include "kernels/norm/rms_norm.h"

namespace opkiln::kernels::gguf {

__device__ __forceinline__ float2 add(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

class RowNorm {
 public:
  static constexpr int kRuns = kSpan / kRun;
  using Span = uint2[kRuns];  // a lane's share, as the tensor cores' right factor

  __device__ explicit RowNorm(uint8_t* shared)
      : squares_(reinterpret_cast<float*>(shared + FewRowsPlan::kBarrierBytes)) {}

  // The norm's weights for one span, spread over a warp to spare its registers.
  class Weights {
   public:
    __device__ __forceinline__ void load(const Product& p, int column) {
      const int first = column + threadIdx.x % cuda::kWarpSize / 4 * 2 * kRun;
      if (first >= p.weight.columns) return;  // Every block is whole pairs of runs.
      const uint2* mine = static_cast<const uint2*>(p.norm_weight) + first / 4 + threadIdx.x % 4;
      two_runs_[0] = mine[0];
      two_runs_[1] = mine[4];
    }

    // A lane's x is zero outside its `Spans::kOwnRuns` runs, so any weights will do there.
    template <class Spans>
    __device__ __forceinline__ void apply(Span& x) const {
#pragma unroll
      for (int i = 0; i < Spans::kOwnRuns; ++i) {
        const int owner = (Spans::first_own_run() + i) / 2 * 4 + threadIdx.x % 4;
        const uint32_t low = __shfl_sync(cuda::kAllLanes, two_runs_[i % 2].x, owner);
        const uint32_t high = __shfl_sync(cuda::kAllLanes, two_runs_[i % 2].y, owner);
#pragma unroll
        for (int run = i; run < kRuns; run += Spans::kOwnRuns)
          x[run] = {times(x[run].x, low), times(x[run].y, high)};
      }
    }

   private:
    uint2 two_runs_[2] = {};
  };

  // Before a block barrier.
  __device__ void clear() const {
    for (int i = threadIdx.x; i < FewRowsPlan::kSquaresBytes / 16; i += blockDim.x)
      reinterpret_cast<float4*>(squares_)[i] = {};
  }

  // The squares are the diagonal of x's product with itself. `Spans` says which of the product's
  // columns make up a row of x.
  template <class Spans>
  __device__ __forceinline__ void add_squares(const Span& x, int span, int octet) const {
    float d[2][4] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      ptx::mma<__nv_bfloat16>(d[run % 2], {x[run].x, 0, x[run].y, 0}, x[run].x, x[run].y);
    const int lane = threadIdx.x % cuda::kWarpSize;
    const float diagonal = lane / 4 % 2 == 0 ? d[0][0] + d[1][0] : d[0][1] + d[1][1];
    float sum = 0;
#pragma unroll
    for (int part = 0; part < Spans::kColumnsPerRow; ++part) {
      const int column = Spans::column_of(lane % 8, part);
      sum += __shfl_sync(cuda::kAllLanes, diagonal, 4 * column + column / 2);
    }
    if (lane < 8) squares_[(4 * octet + lane / 2) * kPairPitch + 2 * span + lane % 2] += sum;
  }

  // Each span's squares of a pair of rows of x.
  __device__ const float4* column(int pair) const {
    return reinterpret_cast<const float4*>(squares_ + pair * kPairPitch);
  }

  __device__ __forceinline__ static float2 total(const float4* column) {
    float4 sums = column[0];
#pragma unroll
    for (int i = 1; i < kPairPitch / 4; ++i) {
      const float4 more = column[i];
      sums = {sums.x + more.x, sums.y + more.y, sums.z + more.z, sums.w + more.w};
    }
    return {sums.x + sums.z, sums.y + sums.w};
  }

  __device__ __forceinline__ static float2 scales(const Product& p, float2 squares) {
    const float inverse_width = ptx::reciprocal(int(p.weight.columns));
    return {norm::RmsFactors<float>(squares.x, 0, inverse_width, p.epsilon).scale,
            norm::RmsFactors<float>(squares.y, 0, inverse_width, p.epsilon).scale};
  }

 private:
  static constexpr int kPairPitch = 2 * FewRowsPlan::most_warps(2, 1, true);
  static_assert(8 * kPairPitch * sizeof(float) == FewRowsPlan::kSquaresBytes);

  __device__ static uint32_t times(uint32_t a, uint32_t b) {
    const __nv_bfloat162 product =
        __hmul2(reinterpret_cast<__nv_bfloat162&>(a), reinterpret_cast<__nv_bfloat162&>(b));
    return reinterpret_cast<const uint32_t&>(product);
  }

  float* squares_;  // for each span of a phase and each row of x
};

}  // namespace opkiln::kernels::gguf
