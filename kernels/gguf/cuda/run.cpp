#include "kernels/gguf/cuda/launchers.h"
#include "kernels/gguf/formats/formats.h"

namespace opkiln::kernels::gguf {
namespace {

template <class Body>
void for_each_part(const GemmParams& product, const Gpu& gpu, Body body) {
  const int64_t before = rows_before_last_wave(product, gpu);
  for (const GemmParams& part :
       {rows_of(product, 0, before), rows_of(product, before, product.weight.rows - before)}) {
    if (part.weight.rows > 0) body(part, plan_gemm(part, gpu));
  }
}

}  // namespace

bool cuda_takes(const GemmParams& product) {
  return route_for(product, current_gpu()) != Route::kDense;
}

// In float16, x times the norm's weight could overflow before it is scaled.
bool cuda_normalizes(const GemmParams& product) {
  return product.dtype == DType::kBFloat16 && route_for(product, current_gpu()) == Route::kGemv;
}

int64_t cuda_workspace_bytes(const GemmParams& product) {
  const Gpu gpu = current_gpu();
  if (route_for(product, gpu) != Route::kTiles) return 0;
  int64_t bytes = 0;
  for_each_part(product, gpu, [&](const GemmParams& part, const GemmPlan& plan) {
    bytes = max(bytes, split_k_bytes(part, plan));
  });
  return bytes;
}

void run_cuda(const GemmParams& product, Stream stream) {
  const Gpu gpu = current_gpu();
  if (route_for(product, gpu) == Route::kGemv)
    return launch_gemv(product, plan_gemv(product, gpu), gpu, stream);

  for_each_part(product, gpu, [&](const GemmParams& part, const GemmPlan& plan) {
    if (!gpu.hopper) launch_mma_gemm(part, plan, gpu, stream);
#if OPKILN_WITH_HOPPER
    if (gpu.hopper) launch_wgmma_gemm(part, plan, gpu, stream);
#endif
    if (plan.splits > 1) launch_split_k_reduce(part, plan, gpu, stream);
  });
}

bool cuda_takes(const DualGemmParams& dual) {
  return dual.first.rows <= 16 && current_gpu().sms >= 4 &&
         CoarseFormats::has(dual.first.weight.type) && FineFormats::has(dual.second.weight.type);
}

void run_cuda(const DualGemmParams& dual, Stream stream) {
  const Gpu gpu = current_gpu();
  launch_gemv(dual, plan_dual_gemv(dual, gpu), gpu, stream);
}

}  // namespace opkiln::kernels::gguf
