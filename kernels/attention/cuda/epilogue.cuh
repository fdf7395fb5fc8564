// Stores a warp's 16 rows: as the result, or as a part for finish.cu to merge.
#pragma once

#include "kernels/attention/cuda/softmax.cuh"
#include "kernels/attention/plan.h"
#include "kernels/attention/softmax_merge.h"

namespace opkiln::kernels::attention {

// Among a row's four lanes: word j of lane t becomes word t of lane j.
__device__ __forceinline__ void transpose_words(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = (threadIdx.x & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t got =
          __shfl_xor_sync(cuda::kAllLanes, is_upper ? words[low] : words[low + bit], bit);
      words[low] = is_upper ? got : words[low];
      words[low + bit] = is_upper ? words[low + bit] : got;
    }
  }
}

// Stores the first `dim` columns of one half, times `factor`.
template <class T, int kCount>
__device__ __forceinline__ void store_row(T* row, const float (&acc)[kCount], int half,
                                          float factor, int dim) {
  const int lane = threadIdx.x % 4;
  const auto scaled = [&](int n8, int i) { return acc[4 * n8 + 2 * half + i] * factor; };
  if constexpr (sizeof(T) == 4) {
#pragma unroll
    for (int n8 = 0; n8 < kCount / 4; ++n8) {
      if (8 * n8 < dim) {
        *reinterpret_cast<float2*>(row + 8 * n8 + 2 * lane) = {scaled(n8, 0), scaled(n8, 1)};
      }
    }
  } else {
#pragma unroll
    for (int n8 = 0; n8 < kCount / 4; n8 += 4) {
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        words[j] = cuda::pack_half2<T>(scaled(n8 + j, 0), scaled(n8 + j, 1));
      }
      transpose_words(words);
      if (const int column = 8 * (n8 + lane); column < dim) {
        *reinterpret_cast<uint4*>(row + column) = {words[0], words[1], words[2], words[3]};
      }
    }
  }
}

// `acc` has the columns from `first_column` on.
template <class T, bool kIsFloat8, int kCount>
__device__ __forceinline__ void store_result(const Params& p, const Pass& pass, const Task& task,
                                             int first_row, int first_column,
                                             const float (&acc)[kCount], const Softmax& softmax) {
  const float unit = Scoring(p, scale_of<kIsFloat8>(p.k, task)).unit();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float row_sum = across_row(softmax.row_sum[half], [](float a, float b) { return a + b; });
    if (task.is_bad) row_sum = NAN;
    float factor = row_sum == 0 ? 0 : ptx::rcp_approx_ftz(row_sum) * scale_of<kIsFloat8>(p.v, task);
    float lse = fmaf(softmax.row_max[half] * unit, std::numbers::ln2_v<float>, logf(row_sum));

    const int row = first_row + row_of_half(half);
    const int dim = row < task.rows.count ? p.dim - first_column : 0;
    const bool is_whole = task.slot == Task::kWhole;
    if (is_whole && p.sinks != nullptr) {
      SoftmaxState all{lse, 1};
      factor *= all.add_sink(p.sinks[task.rows.head(p, row)]);
      factor *= all.normalizer();
      lse = all.lse();
    }
    const int64_t place = is_whole ? task.rows.place(p, row) : task.slot * pass.slot_rows + row;
    if (dim > 0 && first_column + threadIdx.x % 4 == 0) (is_whole ? p.lse : pass.lse)[place] = lse;
    if (is_whole) {
      store_row(static_cast<T*>(p.out) + place * p.dim + first_column, acc, half, factor, dim);
    } else {
      store_row(pass.out + place * p.dim + first_column, acc, half, factor, dim);
    }
  }
}

}  // namespace opkiln::kernels::attention
