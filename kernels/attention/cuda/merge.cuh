// The split-KV reduction: merges the parts of a row in a fixed order, and stores the result.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/attention/softmax_merge.h"
#include "kernels/cuda/types.cuh"

namespace opkiln::kernels::attention {

// A row's result for some of its keys.
struct Part {
  const float* lse;
  const float* out;
};

// By a warp. `place` is the row's in `lse`, and `part_at(i)` gives each Part. With no parts it
// only warms up: it goes through the same code, and touches no memory.
template <class T, int kPartsAtOnce, class PartAt>
__device__ __forceinline__ void merge_row(const Params& p, int64_t place, int parts,
                                          PartAt part_at) {
  using Four = cuda::Pack<float>;
  const float sink = p.sinks == nullptr || parts == 0 ? 0 : p.sinks[int(place) % p.heads()];
  for (int column = threadIdx.x % cuda::kWarpSize * 4; column < p.dim;
       column += 4 * cuda::kWarpSize) {
    SoftmaxState softmax;
    Four acc = {};
#pragma unroll 1
    for (int first = 0; first < max(parts, 1); first += kPartsAtOnce) {
      SoftmaxState states[kPartsAtOnce];  // A part comes normalized, so its sum is 1.
      Four values[kPartsAtOnce];
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const Part part = part_at(min(first + i, parts - 1));
        states[i] = {first + i < parts ? *part.lse : -INFINITY, 1};
        values[i] = first + i < parts ? cuda::load_pack(part.out + column) : Four{};
      }
      const auto exp = [](float x) { return __expf(x); };
      const float rescale = softmax.raise(states, exp);
#pragma unroll
      for (float& value : acc.values) value *= rescale;
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const float weight = softmax.add(states[i], exp);
#pragma unroll
        for (int j = 0; j < Four::kSize; ++j) acc.values[j] += weight * values[i].values[j];
      }
    }

    float factor = p.sinks == nullptr ? 1 : softmax.add_sink(sink);
    factor *= softmax.normalizer();
    struct alignas(4 * sizeof(T)) {
      T values[4];
    } result;
#pragma unroll
    for (int j = 0; j < Four::kSize; ++j) result.values[j] = T(acc.values[j] * factor);
    if (parts == 0) return;
    *reinterpret_cast<decltype(result)*>(static_cast<T*>(p.out) + place * p.dim + column) = result;
    if (column == 0) p.lse[place] = softmax.lse();
  }
}

}  // namespace opkiln::kernels::attention
