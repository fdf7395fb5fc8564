#include <stdexcept>
#include <string>

#include "kernels/gguf/cuda/built_formats.h"
#include "kernels/gguf/cuda/launchers.h"

namespace opkiln::kernels::gguf {
namespace {

void check_is_built(const Weight& weight) {
  if (BuiltFormats::has(weight.type)) return;
  throw std::runtime_error(std::string("opkiln: this build has no CUDA kernels for ") +
                           layout_of(weight.type).name + ", which OPKILN_GGUF_FORMATS left out");
}

template <class Body>
void for_each_launch(const GemmParams& params, const Gpu& gpu, Body body) {
  const int64_t before = rows_before_last_wave(params, gpu);
  for (const GemmParams& part :
       {rows_of(params, 0, before), rows_of(params, before, params.weight.rows - before)}) {
    if (part.weight.rows > 0) body(part, plan_gemm(part, gpu));
  }
}

template <class Format>
void run_gemm(const GemmParams& params, const Gpu& gpu, Stream stream) {
  Launcher<GemmPlan>* launch = launch_mma_gemm<Format>;
  if constexpr (OPKILN_WITH_WGMMA) {
    if (gpu.wgmma) launch = launch_wgmma_gemm<Format>;
  }
  for_each_launch(params, gpu, [&](const GemmParams& part, const GemmPlan& plan) {
    launch(part, plan, gpu, stream);
    if (plan.splits > 1) launch_split_k_reduce(part, plan, gpu, stream);
  });
}

}  // namespace

int64_t cuda_workspace_bytes(const GemmParams& params) {
  if (params.route != Route::kGemm) return 0;
  int64_t bytes = 0;
  for_each_launch(params, current_gpu(), [&](const GemmParams& part, const GemmPlan& plan) {
    bytes = max(bytes, split_k_bytes(part, plan));
  });
  return bytes;
}

void run_cuda(const GemmParams& params, Stream stream) {
  const Gpu gpu = current_gpu();
  check_is_built(params.weight);
  BuiltFormats::dispatch(params.weight.type, [&]<class Format>() {
    if (params.route == Route::kGemm) return run_gemm<Format>(params, gpu, stream);
    launch_gemv<Format>(params, plan_gemv(params, gpu), gpu, stream);
  });
}

void run_cuda(const MultiGemvParams& params, Stream stream) {
  for (const GemmParams& part : params.parts) check_is_built(part.weight);
  const Gpu gpu = current_gpu();
  const MultiGemvPlan plans = plan_multi_gemv(params, gpu);
  dispatch_x_rows<2>(plans[0],
                     [&]<int kXRows>() { launch_multi_gemv<kXRows>(params, plans, gpu, stream); });
}

}  // namespace opkiln::kernels::gguf
