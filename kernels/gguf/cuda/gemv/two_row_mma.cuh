// What mma.cuh does, in fewer instructions, for one or two rows of 16-bit x.
//
// Two rows leave six of the tensor cores' eight columns free. So each quarter of the K tile gets
// two columns of its own, in which the rest of x is zero. A lane's results are then those of the
// groups whose scales it has unpacked: no scale is passed around, and mins need no product.
//
//   column of B     0   1  |  2   3  |  4   5  |  6   7
//   row of x        0   1  |  1   0  |  0   1  |  1   0
//   not zero in     k 0-63 |  64-127 | 128-191 | 192-255
#pragma once

#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/gguf/cuda/gemv/a_operand.cuh"
#include "kernels/gguf/cuda/scales.cuh"
#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {

template <class Format, class T, Share kShare = kBestShare<Format>>
class TwoRowMma {
 public:
  using Row = GemvRow<Format, kShare>;
  static constexpr int kN8Tiles = 1;
  static constexpr float kUnit = QuantOperand<Format, T>::kUnit;

  // Odd quarters have the two rows the other way round, which shortens the sum over quarters.
  __device__ static int x_row(int /*n8*/) { return (threadIdx.x / 4 ^ column_quarter()) % 2; }
  static constexpr int kColumnsPerRow = 4;
  __device__ static int column_of(int row, int quarter) {
    return 2 * quarter + (row ^ quarter) % 2;
  }

  static constexpr int kOwnK16 = kTileK / kK16 / 4;
  __device__ static int first_own_k16() { return column_quarter() * kOwnK16; }
  __device__ auto& x(int /*n8*/) { return x_; }

  __device__ __forceinline__ void load(int /*n8*/, const uint8_t* k_tile) {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      // As a comparison, this would become a tree of branches instead of predicates.
      if ((1u << column_quarter() & 1u << quarter) == 0) continue;
#pragma unroll
      for (int k16 = quarter * kK16Count / 4; k16 < (quarter + 1) * kK16Count / 4; ++k16)
        x_[k16] = load_16_bit_share<kShare>(k_tile, k16);
    }
  }

  __device__ __forceinline__ void prepare() {
    if constexpr (Quants::kScalesX) x_scale_.apply(x_);
    if constexpr (Quants::kHasMins) {
      const uint32_t ones = cuda::pack_half2<T>(1, 1);
      float d[kOwn][4] = {};
#pragma unroll
      for (int k16 = 0; k16 < kK16Count; ++k16)
        ptx::mma<T>(d[place_of(k16)], {ones, ones, ones, ones}, x_[k16].x, x_[k16].y);
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i) x_sums_[i / 2][i % 2] = d[i / 2][i % 2] / kUnit;
    }
  }

  // Lane 4 * g + t returns what mma gives lane 4 * g as its result number t.
  __device__ __forceinline__ float multiply(Row upper, Row lower) const {
    float d[kOwn][4] = {};
#pragma unroll
    for (int k16 = 0; k16 < kK16Count; ++k16) {
      uint32_t a[4];
      Quants::unpack(upper, lower, k16, a);
      ptx::mma<T>(d[place_of(k16)], a, x_[k16].x, x_[k16].y);
    }
    const QuadScales<Format, kTileK> scale_min[2] = {{upper, Quants::kBias},
                                                     {lower, Quants::kBias}};
    float acc[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int own = 0; own < kOwn; ++own) {
        const ScaleMin group = scale_min[i / 2].own[own];
        acc[i] = fmaf(group.scale, d[own][i], acc[i]);
        if constexpr (Quants::kHasMins) acc[i] = fmaf(group.min, x_sums_[own][i % 2], acc[i]);
      }
    }
    if constexpr (Quants::kScalesX) x_scale_.undo(acc);
    const float of_upper = acc[0] + __shfl_xor_sync(cuda::kAllLanes, acc[1], 1);
    const float of_lower = acc[2] + __shfl_xor_sync(cuda::kAllLanes, acc[3], 1);
    const bool keeps_upper = threadIdx.x % 4 < 2;
    return (keeps_upper ? of_upper : of_lower) +
           __shfl_xor_sync(cuda::kAllLanes, keeps_upper ? of_lower : of_upper, 2);
  }

 private:
  using Quants = QuantOperand<Format, T>;
  static constexpr int kK16Count = kTileK / kK16;
  static constexpr int kOwn = QuadScales<Format, kTileK>::kOwn;

  // Of a k16's group, among those of its quarter.
  __device__ static constexpr int place_of(int k16) { return k16 * kK16 / Format::kGroup % kOwn; }
  // The quarter whose values of x this lane holds.
  __device__ static unsigned column_quarter() { return threadIdx.x / 8 % 4; }

  uint2 x_[kK16Count] = {};
  float x_sums_[kOwn][2];
  XScale x_scale_;
};

}  // namespace opkiln::kernels::gguf
