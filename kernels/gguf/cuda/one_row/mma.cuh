// One warp's product of a K tile of 16 weight rows with one row of 16-bit x.
//
// The tensor cores' eight columns hold the eight 32s of the K tile, so x takes four registers. Each
// mma has one column of use, and the lanes that get it are those that have unpacked its scales:
//
//   column of B     0     1    |   2     3    |   4     5    |   6     7
//   k16s           0-1   2-3   |  4-5   6-7   |  8-9  10-11  | 12-13 14-15
//   lane of a quad      0      |      1       |      2       |      3
#pragma once

#include "kernels/cuda/ptx/arithmetic.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/gguf/cuda/gemv/a_operand.cuh"
#include "kernels/gguf/cuda/scales.cuh"
#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {

template <class Format, class T>
class OneRowMma {
 public:
  using Row = GemvRow<Format, kCompactShare<Format>>;
  static constexpr float kUnit = QuantOperand<Format, T>::kUnit;

  // `x` is this lane's share of its column's two k16s.
  __device__ __forceinline__ void take(const uint2 (&x)[2]) {
    x_[0] = x[0];
    x_[1] = x[1];
    if constexpr (Quants::kScalesX) x_scale_.apply(x_);
    if constexpr (Quants::kHasMins) {
      const uint32_t ones = cuda::pack_half2<T>(1, 1);
      float d[kOwn / 2][4] = {};
#pragma unroll
      for (int k16 = 0; k16 < 2; ++k16)
        ptx::mma<T>(d[k16 % (kOwn / 2)], {ones, ones, ones, ones}, x_[k16].x, x_[k16].y);
#pragma unroll
      for (int own = 0; own < kOwn; ++own)
        x_sums_[own] = d[own % (kOwn / 2)][own / (kOwn / 2)] / kUnit;
    }
  }

  // The even lanes of a quad get the upper row's sum, and the odd ones the lower row's.
  __device__ __forceinline__ float multiply(Row upper, Row lower) const {
    const unsigned quarter = upper.quarter;
    float own[2][kOwn] = {};
    // Unrolled, ptxas would load so far ahead that it spills.
#pragma unroll 1
    for (unsigned half = 0; half < 2; ++half) {
#pragma unroll
      for (int group = 0; group < 2 * kOwn; ++group) {
        float d[4] = {};
#pragma unroll
        for (int k16 = group * 4 / kOwn; k16 < (group + 1) * 4 / kOwn; ++k16) {
          uint32_t a[4];
          Quants::unpack(upper, lower, (half & 1) * 8 | k16, a);
          ptx::mma<T>(d, a, x_[k16 % 2].x, x_[k16 % 2].y);
        }
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          ptx::copy_if(quarter == 2 * half + group / kOwn, d[2 * row + column_of(group % kOwn)],
                       own[row][group % kOwn]);
        }
      }
    }
    const QuadScales<Format, kTileK> scale_min[2] = {{upper, Quants::kBias},
                                                     {lower, Quants::kBias}};
    float acc[4] = {};  // as mma's
#pragma unroll
    for (int i = 0; i < 2 * kOwn; ++i) {
      const ScaleMin group = scale_min[i / kOwn].own[i % kOwn];
      float& sum = acc[i / kOwn * 2 + (Quants::kScalesX ? column_of(i % kOwn) : 0)];
      sum = fmaf(group.scale, own[i / kOwn][i % kOwn], sum);
      if constexpr (Quants::kHasMins) sum = fmaf(group.min, x_sums_[i % kOwn], sum);
    }
    if constexpr (Quants::kScalesX) x_scale_.undo(acc);
    const float of_upper = Quants::kScalesX ? acc[0] + acc[1] : acc[0];
    const float of_lower = Quants::kScalesX ? acc[2] + acc[3] : acc[2];
    const bool is_odd = quarter % 2;
    const float half = (is_odd ? of_lower : of_upper) +
                       __shfl_xor_sync(cuda::kAllLanes, is_odd ? of_upper : of_lower, 1);
    return half + __shfl_xor_sync(cuda::kAllLanes, half, 2);
  }

 private:
  using Quants = QuantOperand<Format, T>;
  static constexpr int kOwn = QuadScales<Format, kTileK>::kOwn;

  // Which of a lane's two columns has one of its groups.
  __device__ static constexpr int column_of(int own) { return own / (kOwn / 2); }

  uint2 x_[2];
  float x_sums_[kOwn];
  XScale x_scale_;
};

}  // namespace opkiln::kernels::gguf
