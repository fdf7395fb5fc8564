// The scales and offsets of part of a weight row. The four lanes that read the row each unpack a
// quarter of them, and pass them around.
#pragma once

#include "kernels/gguf/cuda/reader.cuh"

namespace opkiln::kernels::gguf {

template <class Format, int kColumns>
struct SharedFactors {
  static constexpr int kOwn = kColumns / Format::kGroup / 4;

  Factors own[kOwn];  // of the groups from kOwn * quarter on

  // For codes that come with `bias` added, rather than with the format's zero taken away.
  template <class Row>
  __device__ __forceinline__ SharedFactors(Row row, float bias) {
    if constexpr (kOwn == 2 && requires { Format::factor_pair(row, 0, own); }) {
      Format::factor_pair(row, row.quarter, own);
    } else {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) own[i] = factors_in<Format>(row, row.quarter * kOwn + i);
    }
    if (bias == 0) return;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      own[i].offset =
          Format::kHasOffset ? fmaf(-bias, own[i].scale, own[i].offset) : -bias * own[i].scale;
    }
  }

  __device__ float scale(int group) const { return from_owner(own[group % kOwn].scale, group); }
  __device__ float offset(int group) const { return from_owner(own[group % kOwn].offset, group); }

 private:
  __device__ static float from_owner(float value, int group) {
    return __shfl_sync(cuda::kAllLanes, value, group / kOwn, 4);
  }
};

}  // namespace opkiln::kernels::gguf
