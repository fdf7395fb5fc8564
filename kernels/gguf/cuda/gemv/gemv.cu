// mainloop.cuh for one product.

#include "kernels/gguf/cuda/gemv/mainloop.cuh"
#include "kernels/gguf/cuda/launchers.h"
#include "kernels/gguf/formats/formats.h"

namespace opkiln::kernels::gguf {
namespace {

template <class Format, class T, int kXRows>
__global__ void __launch_bounds__(kMaxThreads<T, kXRows>, 1)
    gemv(const __grid_constant__ GemmParams p, const __grid_constant__ GemvPlan plan) {
  run_block<Format, T, kXRows>(p, plan, blockIdx.x);
}

}  // namespace

void launch_gemv(const GemmParams& product, const GemvPlan& plan, const Gpu& gpu, Stream stream) {
  Formats::dispatch(product.weight.type, [&]<class Format>() {
    if constexpr (kIsQuantized<Format>) {
      cuda::Floats::dispatch(product.dtype, [&]<class T>() {
        dispatch_x_rows<T>(plan, [&]<int kXRows>() {
          cuda::launch(gemv<Format, T, kXRows>, launch_for(plan, gpu, stream), product, plan);
        });
      });
    }
  });
}

}  // namespace opkiln::kernels::gguf
