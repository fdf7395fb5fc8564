#include "kernels/gguf/cuda/launchers.h"
#include "kernels/gguf/formats/formats.h"

namespace opkiln::kernels::gguf {
namespace {

template <class Body>
void for_each_part(const Product& product, const Gpu& gpu, Body body) {
  const int64_t before = rows_before_last_wave(product, gpu);
  for (const Product& part :
       {rows_of(product, 0, before), rows_of(product, before, product.weight.rows - before)}) {
    if (part.weight.rows > 0) body(part, plan_tiles(part, gpu));
  }
}

}  // namespace

bool cuda_takes(const Product& product) {
  return route_for(product, current_gpu()) != Route::kDense;
}

// In float16, x times the norm's weight could overflow before it is scaled.
bool cuda_normalizes(const Product& product) {
  return product.dtype == DType::kBFloat16 && route_for(product, current_gpu()) == Route::kFewRows;
}

int64_t cuda_workspace_bytes(const Product& product) {
  const Gpu gpu = current_gpu();
  if (route_for(product, gpu) != Route::kTiles) return 0;
  int64_t bytes = 0;
  for_each_part(product, gpu, [&](const Product& part, const TilePlan& plan) {
    bytes = greater(bytes, partial_sum_bytes(part, plan));
  });
  return bytes;
}

void run_cuda(const Product& product, Stream stream) {
  const Gpu gpu = current_gpu();
  if (route_for(product, gpu) == Route::kFewRows)
    return launch_few_rows(product, plan_few_rows(product, gpu), gpu, stream);

  for_each_part(product, gpu, [&](const Product& part, const TilePlan& plan) {
    if (!gpu.hopper) launch_mma_tiles(part, plan, gpu, stream);
#if OPKILN_WITH_HOPPER
    if (gpu.hopper) launch_wgmma_tiles(part, plan, gpu, stream);
#endif
    if (plan.splits > 1) launch_split_sum(part, plan, gpu, stream);
  });
}

bool cuda_takes(const ProductPair& pair) {
  return pair.first.rows <= 16 && current_gpu().multiprocessors >= 4 &&
         CoarseFormats::has(pair.first.weight.type) &&
         FineFormats::has(pair.second.weight.type);
}

void run_cuda(const ProductPair& pair, Stream stream) {
  const Gpu gpu = current_gpu();
  launch_few_rows(pair, plan_pair(pair, gpu), gpu, stream);
}

}  // namespace opkiln::kernels::gguf
