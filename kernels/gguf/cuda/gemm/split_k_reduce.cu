// The split-K reduction of gemm/split_k.cuh as a launch of its own, from the workspace.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/gguf/cuda/gemm/split_k.cuh"
#include "kernels/gguf/cuda/launchers.h"

namespace opkiln::kernels::gguf {
namespace {

constexpr int kThreads = 256;
constexpr int kSplitsAtOnce = 8;
using Four = cuda::Pack<float>;

// With no bound on the blocks, ptxas saves registers by waiting for each pair of loads.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    split_k_reduce(const GemmParams p, const int stride, const int splits) {
  cuda::pdl_trigger();
  const int index = (blockIdx.x * kThreads + threadIdx.x) * Four::kSize;
  const int x_row = index / stride;
  const int first = index % stride;
  cuda::pdl_wait();
  if (x_row >= p.rows) return;
  reduce_four<T, kSplitsAtOnce>(p, x_row, first, splits, [&](int split) {
    return static_cast<const float*>(p.workspace) + (split * int(p.rows) * stride + index);
  });
}

}  // namespace

void launch_split_k_reduce(const GemmParams& params, const GemmPlan& plan, const Gpu& gpu,
                           Stream stream) {
  const int stride = plan.weight_tiles * GemmPlan::kWeightRows;
  cuda::Floats::dispatch_16_bit(params.dtype, [&]<class T>() {
    cuda::launch(split_k_reduce<T>,
                 {.action = "gguf_linear",
                  .stream = stream,
                  .blocks = ceil_div<int64_t>(params.rows * stride, kThreads * Four::kSize),
                  .threads = kThreads,
                  .pdl = gpu.pdl},
                 params, stride, plan.splits);
  });
}

}  // namespace opkiln::kernels::gguf
