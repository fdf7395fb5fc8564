// What mma.cuh does, in fewer instructions, for one or two rows of 16-bit x.
//
// Two rows leave six of the tensor cores' eight columns free. So each quarter of the span gets two
// columns of its own, in which the rest of x is zero. A lane's results are then those of the groups
// whose factors it has unpacked: no scale is passed around, and offsets need no product.
#pragma once

#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/gguf/cuda/gemv/a_operand.cuh"
#include "kernels/gguf/plan/plan.h"
#include "kernels/gguf/cuda/scales.cuh"

namespace opkiln::kernels::gguf {

template <class Format, class T>
class PairProduct {
 public:
  using Row = Reader<Format, Share::kAdjacent>;
  static constexpr int kOctets = 1;
  static constexpr float kUnit = CodePairs<Format, T>::kUnit;

  // Odd quarters have the two rows the other way round, which shortens the sum over quarters.
  __device__ static int x_row(int /*octet*/) { return (threadIdx.x / 4 ^ column_quarter()) % 2; }
  static constexpr int kColumnsPerRow = 4;
  __device__ static int column_of(int row, int quarter) {
    return 2 * quarter + (row ^ quarter) % 2;
  }

  static constexpr int kOwnRuns = kSpan / kRun / 4;
  __device__ static int first_own_run() { return column_quarter() * kOwnRuns; }
  __device__ auto& x(int /*octet*/) { return x_; }

  __device__ __forceinline__ void load(int /*octet*/, const uint8_t* span) {
    const uint2* mine = reinterpret_cast<const uint2*>(span) + threadIdx.x % 4;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      // As a comparison, this would become a tree of branches instead of predicates.
      if ((1u << column_quarter() & 1u << quarter) == 0) continue;
#pragma unroll
      for (int run = quarter * kRuns / 4; run < (quarter + 1) * kRuns / 4; ++run)
        x_[run] = mine[4 * run];
    }
  }

  __device__ __forceinline__ void prepare() {
    if constexpr (Codes::kHasOffsets) {
      const uint32_t ones = cuda::narrow_pair<T>(1, 1);
      float d[kOwn][4] = {};
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        ptx::mma<T>(d[place_of(run)], {ones, ones, ones, ones}, x_[run].x, x_[run].y);
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i) x_sums_[i / 2][i % 2] = d[i / 2][i % 2] / kUnit;
    }
  }

  // Lane 4 * g + t returns what mma gives lane 4 * g as its result number t.
  __device__ __forceinline__ float multiply(Row upper, Row lower) const {
    float d[kOwn][4] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint32_t a[4];
      Codes::unpack(upper, lower, run, a);
      ptx::mma<T>(d[place_of(run)], a, x_[run].x, x_[run].y);
    }
    const SharedFactors<Format, kSpan> factors[2] = {{upper, Codes::kBias}, {lower, Codes::kBias}};
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int own = 0; own < kOwn; ++own) {
        const Factors mine = factors[i / 2].own[own];
        sums[i] = fmaf(mine.scale, d[own][i], sums[i]);
        if constexpr (Codes::kHasOffsets) sums[i] = fmaf(mine.offset, x_sums_[own][i % 2], sums[i]);
      }
    }
    const float of_upper = sums[0] + __shfl_xor_sync(cuda::kAllLanes, sums[1], 1);
    const float of_lower = sums[2] + __shfl_xor_sync(cuda::kAllLanes, sums[3], 1);
    const bool keeps_upper = threadIdx.x % 4 < 2;
    return (keeps_upper ? of_upper : of_lower) +
           __shfl_xor_sync(cuda::kAllLanes, keeps_upper ? of_lower : of_upper, 2);
  }

 private:
  using Codes = CodePairs<Format, T>;
  static constexpr int kRuns = kSpan / kRun;
  static constexpr int kOwn = SharedFactors<Format, kSpan>::kOwn;

  // Of a run's group, among those of its quarter.
  __device__ static constexpr int place_of(int run) { return run * kRun / Format::kGroup % kOwn; }
  // The quarter whose values of x this lane holds.
  __device__ static unsigned column_quarter() { return threadIdx.x / 8 % 4; }

  uint2 x_[kRuns] = {};
  float x_sums_[kOwn][2];
};

}  // namespace opkiln::kernels::gguf
