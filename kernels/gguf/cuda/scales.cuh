// The scales and mins of part of a weight row. The four lanes that read the row each unpack a
// quarter of them, and pass them around.
#pragma once

#include "kernels/gguf/cuda/reader.cuh"

namespace opkiln::kernels::gguf {

template <class Format, int kColumns, bool = kIsQuantized<Format>>
struct QuadScales {
  static constexpr int kOwn = kColumns / Format::kGroup / 4;

  ScaleMin own[kOwn];  // of the groups from kOwn * quarter on

  // For quants that come with `bias` added, rather than with the format's zero taken away.
  template <class Row>
  __device__ __forceinline__ QuadScales(Row row, float bias) {
    if constexpr (kOwn == 2 && requires { Format::two_scale_mins(row, 0, own); }) {
      Format::two_scale_mins(row, row.quarter, own);
    } else {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) own[i] = scale_min_in<Format>(row, row.quarter * kOwn + i);
    }
    if (bias == 0) return;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      own[i].min = Format::kHasMin ? fmaf(-bias, own[i].scale, own[i].min) : -bias * own[i].scale;
    }
  }

  __device__ float scale(int group) const { return from_owner(own[group % kOwn].scale, group); }
  __device__ float min(int group) const { return from_owner(own[group % kOwn].min, group); }

 private:
  __device__ static float from_owner(float value, int group) {
    return __shfl_sync(cuda::kAllLanes, value, group / kOwn, 4);
  }
};

template <class Format, int kColumns>
struct QuadScales<Format, kColumns, false> {
  static constexpr int kOwn = 2;

  ScaleMin own[kOwn] = {{1}, {1}};

  template <class Row>
  __device__ QuadScales(Row /*row*/, float /*bias*/) {}

  __device__ float scale(int /*group*/) const { return 1; }
};

}  // namespace opkiln::kernels::gguf
