// mainloop.cuh for one product.

#include "kernels/gguf/cuda/gemv/mainloop.cuh"
#include "kernels/gguf/cuda/launchers.h"
#include "kernels/gguf/formats/formats.h"

namespace opkiln::kernels::gguf {
namespace {

template <class Format, class T, int kXRows>
__global__ void __launch_bounds__(kMostThreads<T, kXRows>, 1)
    multiply_few_rows(const __grid_constant__ Product p, const __grid_constant__ FewRowsPlan plan) {
  run_block<Format, T, kXRows>(p, plan, blockIdx.x);
}

}  // namespace

void launch_few_rows(const Product& product, const FewRowsPlan& plan, const Gpu& gpu,
                     Stream stream) {
  Formats::dispatch(product.weight.type, [&]<class Format>() {
    if constexpr (kIsQuantized<Format>) {
      cuda::Floats::dispatch(product.dtype, [&]<class T>() {
        dispatch_x_rows<T>(plan, [&]<int kXRows>() {
          cuda::launch(multiply_few_rows<Format, T, kXRows>, launch_for(plan, gpu, stream), product,
                       plan);
        });
      });
    }
  });
}

}  // namespace opkiln::kernels::gguf
