// The GEMV kernel for one weight.
#pragma once

#include "kernels/gguf/cuda/gemv/mainloop.cuh"
#include "kernels/gguf/cuda/launchers.h"

namespace opkiln::kernels::gguf {

template <class Format, class T, int kXRows>
__global__ void __launch_bounds__(kMaxThreads<T, kXRows>, 1)
    gemv(const __grid_constant__ GemmParams p, const __grid_constant__ GemvPlan plan) {
  run_block<Format, T, kXRows>(p, plan, blockIdx.x);
}

template <class Format>
void launch_gemv(const GemmParams& params, const GemvPlan& plan, const Gpu& gpu, Stream stream) {
  cuda::Floats::dispatch(params.dtype, [&]<class T>() {
    if constexpr (kIsQuantized<Format> || sizeof(T) == 2) {
      dispatch_x_rows<sizeof(T)>(plan, [&]<int kXRows>() {
        cuda::launch(gemv<Format, T, kXRows>, launch_for(plan, gpu, stream), params, plan);
      });
    }
  });
}

}  // namespace opkiln::kernels::gguf
