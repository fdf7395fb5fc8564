// The GEMV kernel for two weights in one launch, each on blocks of its own. llama.cpp's mixes give
// V a finer type than Q and K, and a launch for V alone would be nearly all latency.
//
// Each weight has code of its own. Picking the parameters at run time instead costs a decode step
// 3% of its speed.

#include "kernels/gguf/cuda/gemv/mainloop.cuh"
#include "kernels/gguf/cuda/launchers.h"
#include "kernels/gguf/formats/formats.h"

namespace opkiln::kernels::gguf {
namespace {

using T = __nv_bfloat16;

template <int kXRows, class... Format>
__device__ __forceinline__ void run_block_of(FormatList<Format...>, const GemmParams& p,
                                             const GemvPlan& plan, int index) {
  (void)((p.weight.type == Format::kId && (run_block<Format, T, kXRows>(p, plan, index), true)) ||
         ...);
}

template <int kXRows>
__global__ void __launch_bounds__(kMaxThreads<T, kXRows>, 1)
    dual_gemv(const __grid_constant__ DualGemmParams dual, const __grid_constant__ DualPlan plans,
              int first_blocks) {
  if (blockIdx.x < first_blocks) {
    run_block_of<kXRows>(CoarseFormats{}, dual.first, plans.first, blockIdx.x);
  } else {
    run_block_of<kXRows>(FineFormats{}, dual.second, plans.second, blockIdx.x - first_blocks);
  }
}

}  // namespace

void launch_dual_gemv(const DualGemmParams& dual, const DualPlan& plans, const Gpu& gpu,
                      Stream stream) {
  const cuda::Launch first = launch_for(plans.first, gpu, stream);
  cuda::Launch both = launch_for(plans.second, gpu, stream);
  both.blocks += first.blocks;
  both.threads = max(both.threads, first.threads);
  both.shared_bytes = max(both.shared_bytes, first.shared_bytes);
  dispatch_x_rows<T>(plans.first, [&]<int kXRows>() {
    cuda::launch(dual_gemv<kXRows>, both, dual, plans, static_cast<int>(first.blocks));
  });
}

}  // namespace opkiln::kernels::gguf
