#include "kernels/gguf/launchers.h"

namespace opkiln::kernels::gguf {

bool cuda_takes(const Product& product) {
  return route_for(product, current_gpu()) != Route::kDense;
}

int64_t cuda_workspace_bytes(const Product& product) {
  const Gpu gpu = current_gpu();
  return route_for(product, gpu) == Route::kTiles
             ? partial_sum_bytes(product, plan_tiles(product, gpu))
             : 0;
}

void run_cuda(const Product& product, Stream stream) {
  const Gpu gpu = current_gpu();
  if (route_for(product, gpu) == Route::kFewRows)
    return launch_few_rows(product, plan_few_rows(product, gpu), gpu, stream);

  const TilePlan plan = plan_tiles(product, gpu);
  if (!gpu.hopper) launch_mma_tiles(product, plan, gpu, stream);
#if OPKILN_WITH_HOPPER
  if (gpu.hopper) launch_wgmma_tiles(product, plan, gpu, stream);
#endif
  if (plan.splits > 1) launch_split_sum(product, plan, gpu, stream);
}

}  // namespace opkiln::kernels::gguf
