// Fills the results of a ragged batch's stray tokens, a warp to a token.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ragged.cuh"
#include "kernels/linear_attention/cuda/launchers.h"

namespace opkiln::kernels::linear_attention {
namespace {

using cuda::kWarpSize;

constexpr int kWarps = 4;
constexpr int kMaxBlocks = 128;

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    fill_stray_tokens(const RaggedBatch batch, T* out, int64_t width) {
  cuda::pdl_trigger();
  cuda::pdl_wait();
  cuda::for_each_stray_token(batch, blockIdx.x * kWarps + threadIdx.x / kWarpSize,
                             gridDim.x * kWarps, [&](int token, bool is_padding) {
                               for (int64_t i = threadIdx.x % kWarpSize; i < width; i += kWarpSize)
                                 out[token * width + i] = T(is_padding ? 0 : math::kNan);
                             });
}

}  // namespace

void launch_fill_stray_tokens(const RaggedBatch& batch, DType dtype, void* out, int64_t width,
                              Stream stream) {
  cuda::Floats::dispatch(dtype, [&]<class T>() {
    cuda::launch(fill_stray_tokens<T>,
                 {.action = "filling a ragged batch's padding",
                  .stream = stream,
                  .blocks = min(ceil_div(batch.tokens, kWarps), kMaxBlocks),
                  .threads = kWarps * kWarpSize,
                  .pdl = current_gpu().pdl},
                 batch, static_cast<T*>(out), width);
  });
}

}  // namespace opkiln::kernels::linear_attention
