// Stores a warp's 16 rows: as the result, or as a part for finish.cu to merge.
#pragma once

#include "kernels/attention/plan.h"
#include "kernels/attention/cuda/softmax.cuh"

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
__device__ __forceinline__ void store_row(T* row, const float (&sums)[kCount], int half,
                                          float factor, int dim) {
  const int lane = threadIdx.x % 4;
  const auto scaled = [&](int octet, int i) { return sums[4 * octet + 2 * half + i] * factor; };
  if constexpr (sizeof(T) == 4) {
#pragma unroll
    for (int octet = 0; octet < kCount / 4; ++octet) {
      if (8 * octet < dim) {
        *reinterpret_cast<float2*>(row + 8 * octet + 2 * lane) = {scaled(octet, 0),
                                                                  scaled(octet, 1)};
      }
    }
  } else {
#pragma unroll
    for (int octet = 0; octet < kCount / 4; octet += 4) {
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        words[j] = cuda::narrow_pair<T>(scaled(octet + j, 0), scaled(octet + j, 1));
      }
      transpose_words(words);
      if (const int column = 8 * (octet + lane); column < dim) {
        *reinterpret_cast<uint4*>(row + column) = {words[0], words[1], words[2], words[3]};
      }
    }
  }
}

template <class T, int kCount>
__device__ __forceinline__ void store_result(const Params& p, const Pass& pass, const Task& task,
                                             int first_row, const float (&sums)[kCount],
                                             const Softmax& softmax) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float total = across_row(softmax.total[half], [](float a, float b) { return a + b; });
    if (task.is_bad) total = NAN;
    const float factor = total == 0 ? 0 : ptx::reciprocal(total);
    const float lse =
        fmaf(softmax.top[half] * Scoring(p).unit(), std::numbers::ln2_v<float>, logf(total));

    const int row = first_row + row_of_half(half);
    const int dim = row < task.rows.count ? p.dim : 0;
    const bool is_whole = task.slot == Task::kWhole;
    const int64_t place = is_whole ? task.rows.place(p, row) : task.slot * pass.slot_rows + row;
    if (dim > 0 && threadIdx.x % 4 == 0) (is_whole ? p.lse : pass.lse)[place] = lse;
    if (is_whole) {
      store_row(static_cast<T*>(p.out) + place * p.dim, sums, half, factor, dim);
    } else {
      store_row(pass.out + place * p.dim, sums, half, factor, dim);
    }
  }
}

}  // namespace opkiln::kernels::attention
