// The GEMM's split-K reduction. A thread adds up the partial sums of four neighbouring weight rows,
// in the order of the splits, and takes them through the epilogue.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/gguf/cuda/epilogue.cuh"
#include "kernels/gguf/cuda/launchers.h"

namespace opkiln::kernels::gguf {
namespace {

constexpr int kThreads = 256;
using Four = cuda::Pack<float>;

template <class T>
__global__ void __launch_bounds__(kThreads)
    split_k_reduce(const GemmParams p, const int stride, const int splits) {
  cuda::pdl_trigger();
  const int index = (blockIdx.x * kThreads + threadIdx.x) * Four::kSize;
  const int x_row = index / stride;
  const int first = index % stride;
  cuda::pdl_wait();
  if (x_row >= p.rows || first >= p.weight.rows) return;

  const bool has_both = first + 2 < p.weight.rows;
  const Epilogue<T> low(p, x_row, first);
  const Epilogue<T> high(p, x_row, has_both ? first + 2 : first);
  const auto low_bias = low.load_bias(0);
  const auto high_bias = high.load_bias(0);
  Four total = {};
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const Four part =
        cuda::load_pack(static_cast<const float*>(p.workspace) + split * p.rows * stride + index);
#pragma unroll
    for (int i = 0; i < Four::kSize; ++i) total.values[i] += part.values[i];
  }
  low.store(0, low.values({total.values[0], total.values[1]}, low.load_scale(), low_bias));
  if (has_both)
    high.store(0, high.values({total.values[2], total.values[3]}, high.load_scale(), high_bias));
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
