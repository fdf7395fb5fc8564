// The epilogue: stores a warp's 16 rows of a tile. They pass through shared memory, 32 columns at a
// time, so that neighbouring lanes write neighbouring elements at any alignment.
#pragma once

#include "kernels/cuda/types.cuh"
#include "kernels/math/bits.h"
#include "kernels/matmul/wgmma_tile.cuh"

namespace opkiln::kernels::matmul {

inline constexpr int kWarpRows = 16;

struct alignas(16) Staging {
  static constexpr int kColumns = cuda::kWarpSize;
  float values[kWarpRows][kColumns + 8];  // padded against bank conflicts
};

template <class T>
struct Destination {
  T* corner;
  int64_t row_stride;
  int64_t rows;  // that exist from the corner on
  int64_t columns;
  bool adds;  // to what is there
};

// Splitting is not exact for what is not finite, and truncation shows in what is almost denormal.
__device__ __forceinline__ bool is_suspect(float result) {
  return !(fabsf(result) <= math::kLargestFloat) | (fabsf(result) < 0x1p-100f & result != 0.0f);
}

// Each lane writes kWidth adjacent elements at once.
template <class T, int kWidth>
__device__ __forceinline__ bool write_staged(const Staging& staging, const Destination<T>& to,
                                             int first_column) {
  struct alignas(kWidth * sizeof(T)) Run {
    T values[kWidth];
  };
  struct alignas(kWidth * sizeof(float)) Floats {
    float values[kWidth];
  };
  constexpr int kLanesInRow = Staging::kColumns / kWidth;
  constexpr int kPasses = kWarpRows / kWidth;
  constexpr int kBatch = 4;  // reads of earlier parts' sums that go out together
  const int column = threadIdx.x % kLanesInRow * kWidth;
  const int first_row = threadIdx.x % cuda::kWarpSize / kLanesInRow;
  const int rows =
      first_column + column < to.columns ? static_cast<int>(min<int64_t>(to.rows, kWarpRows)) : 0;

  bool has_suspect = false;
#pragma unroll 1
  for (int pass = 0; pass < kPasses; pass += kBatch) {
    const auto row_of = [&](int i) { return first_row + (pass + i) * kWidth; };
    const auto out = [&](int i) {
      return reinterpret_cast<Run*>(to.corner + row_of(i) * to.row_stride + first_column + column);
    };
    Floats results[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      results[i] = reinterpret_cast<const Floats&>(staging.values[row_of(i)][column]);
    if (to.adds) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Run earlier = row_of(i) < rows ? *out(i) : Run{};
        for (int j = 0; j < kWidth; ++j)
          results[i].values[j] += static_cast<float>(earlier.values[j]);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      Run run;
      for (int j = 0; j < kWidth; ++j) {
        run.values[j] = T(results[i].values[j]);
        has_suspect |= is_suspect(results[i].values[j]);
      }
      if (row_of(i) < rows) *out(i) = run;
    }
  }
  return has_suspect;
}

// Returns whether this lane saw a result that float32's split may have spoiled.
template <class T>
__device__ __forceinline__ bool store_rows(const TileAccumulators<T>& acc, const Destination<T>& to,
                                           Staging& staging) {
  using ptx::Accumulators;
  constexpr int kValuesPerTurn = Accumulators::kSize * Staging::kColumns / Accumulators::kColumns;
  bool has_suspect = false;
#pragma unroll
  for (int column = 0; column < format_for(sizeof(T)).columns; column += Staging::kColumns) {
    const int panel = column / Accumulators::kColumns;
    const int first = column % Accumulators::kColumns / Staging::kColumns * kValuesPerTurn;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kValuesPerTurn; i += 2) {
      reinterpret_cast<float2&>(
          staging.values[Accumulators::row_of(i)][Accumulators::column_of(i)]) = {
          acc.at(panel, first + i), acc.at(panel, first + i + 1)};
    }
    __syncwarp();
    has_suspect |= to.row_stride % 4 == 0 ? write_staged<T, 4>(staging, to, column)
                                          : write_staged<T, 1>(staging, to, column);
  }
  return has_suspect;
}

}  // namespace opkiln::kernels::matmul
