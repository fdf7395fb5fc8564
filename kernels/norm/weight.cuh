#pragma once

#include "kernels/cuda/lanes.cuh"
#include "kernels/norm/rms_norm.h"

namespace opkiln::kernels::norm {

// For x of type T. `column` is a multiple of kCount.
template <class T, int kCount>
__device__ __forceinline__ void load_norm(NormWeight weight, int column, float (&values)[kCount]) {
  const auto load = [&]<class W>(const W* data) {
    const auto lanes = cuda::Lanes<W, kCount>::load(data + column);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = lanes[i];
  };
  weight.is_float32 ? load(static_cast<const float*>(weight.data))
                    : load(static_cast<const T*>(weight.data));
}

}  // namespace opkiln::kernels::norm
