#include <stdexcept>
#include <string>

#include "kernels/gguf/cuda/launchers.h"
#include "kernels/gguf/formats/formats.h"

namespace opkiln::kernels::gguf {
namespace {

// All of them, unless a development build has named a few.
using BuiltFormats = FormatList<OPKILN_GGUF_FORMATS>;

template <class Body>
void dispatch_format(const Weight& weight, Body body) {
  if (!BuiltFormats::has(weight.type)) {
    throw std::runtime_error(std::string("opkiln: this build has no CUDA kernels for ") +
                             layout_of(weight.type).name + ", which OPKILN_GGUF_FORMATS left out");
  }
  BuiltFormats::dispatch(weight.type, body);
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
  dispatch_format(params.weight, [&]<class Format>() {
    if (params.route == Route::kGemm) return run_gemm<Format>(params, gpu, stream);
    launch_gemv<Format>(params, plan_gemv(params, gpu), gpu, stream);
  });
}

void run_cuda(const DualGemmParams& dual, Stream stream) {
  const Gpu gpu = current_gpu();
  launch_dual_gemv(dual, plan_dual_gemv(dual, gpu), gpu, stream);
}

}  // namespace opkiln::kernels::gguf
