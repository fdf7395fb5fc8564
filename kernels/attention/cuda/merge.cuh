// Merges the parts of a row whose keys were divided, in a fixed order, and stores the result.
#pragma once

#include <cfloat>

#include "kernels/attention/attention.h"
#include "kernels/cuda/types.cuh"

namespace opkiln::kernels::attention {

// A row's result for some of its keys.
struct Part {
  const float* lse;
  const float* out;
};

// By a warp. `place` is the row's in `lse`, and `part_at(i)` gives each Part.
template <class T, int kPartsAtOnce, class PartAt>
__device__ __forceinline__ void merge_row(const Params& p, int64_t place, int parts,
                                          PartAt part_at) {
  using Four = cuda::Pack<float>;
  for (int column = threadIdx.x % cuda::kWarpSize * 4; column < p.dim;
       column += 4 * cuda::kWarpSize) {
    float row_max = -FLT_MAX;
    float row_sum = 0;
    Four acc = {};
    for (int first = 0; first < parts; first += kPartsAtOnce) {
      float lse[kPartsAtOnce];
      Four values[kPartsAtOnce];
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const Part part = part_at(min(first + i, parts - 1));
        lse[i] = first + i < parts ? *part.lse : -INFINITY;
        values[i] = first + i < parts ? cuda::load_pack(part.out + column) : Four{};
      }
      float new_max = row_max;
#pragma unroll
      for (const float value : lse) new_max = fmaxf(new_max, value);
      const float rescale = __expf(row_max - new_max);
      row_max = new_max;
      row_sum *= rescale;
#pragma unroll
      for (float& sum : acc.values) sum *= rescale;
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const float weight = __expf(lse[i] - row_max);
        row_sum += weight;
#pragma unroll
        for (int j = 0; j < Four::kSize; ++j) acc.values[j] += weight * values[i].values[j];
      }
    }

    const float factor = row_sum == 0 ? 0 : 1 / row_sum;
    struct alignas(4 * sizeof(T)) {
      T values[4];
    } result;
#pragma unroll
    for (int j = 0; j < Four::kSize; ++j) result.values[j] = T(acc.values[j] * factor);
    *reinterpret_cast<decltype(result)*>(static_cast<T*>(p.out) + place * p.dim + column) = result;
    if (column == 0) p.lse[place] = row_max + logf(row_sum);
  }
}

}  // namespace opkiln::kernels::attention
