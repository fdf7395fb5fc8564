// Finishes a product whose depth was split over blocks. A thread adds up four neighbouring outputs,
// in the order of the splits.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/gguf/cuda/epilogue.cuh"
#include "kernels/gguf/cuda/launchers.h"

namespace opkiln::kernels::gguf {
namespace {

constexpr int kThreads = 256;
using Sums = cuda::Pack<float>;

template <class T>
__global__ void __launch_bounds__(kThreads)
    split_k_reduce(const GemmParams p, const int stride, const int splits) {
  cuda::pdl_trigger();
  const int index = (blockIdx.x * kThreads + threadIdx.x) * Sums::kSize;
  const int x_row = index / stride;
  const int first = index % stride;
  cuda::pdl_wait();
  if (x_row >= p.rows) return;

  T bias[Sums::kSize] = {};
#pragma unroll
  for (int i = 0; i < Sums::kSize; ++i) {
    if (p.bias != nullptr && first + i < p.weight.rows)
      bias[i] = static_cast<const T*>(p.bias)[x_row * p.bias_stride + first + i];
  }
  Sums total = {};
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const Sums part =
        cuda::load_pack(static_cast<const float*>(p.workspace) + split * p.rows * stride + index);
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) total.values[i] += part.values[i];
  }
#pragma unroll
  for (int i = 0; i < Sums::kSize; ++i) {
    if (first + i >= p.weight.rows) break;
    if (p.is_gated) {
      if (i % 2 == 0)
        static_cast<T*>(p.out)[x_row * p.out_stride + (first + i) / 2] =
            gated<T>(total.values[i], total.values[i | 1]);
      continue;
    }
    static_cast<T*>(p.out)[x_row * p.out_stride + first + i] = T(total.values[i] + float(bias[i]));
  }
}

}  // namespace

void launch_split_k_reduce(const GemmParams& product, const GemmPlan& plan, const Gpu& gpu,
                           Stream stream) {
  const int stride = plan.weight_tiles * GemmPlan::kWeightRows;
  cuda::Floats::dispatch_16_bit(product.dtype, [&]<class T>() {
    cuda::launch(split_k_reduce<T>,
                 {.action = "gguf_linear",
                  .stream = stream,
                  .blocks = ceil_div<int64_t>(product.rows * stride, kThreads * Sums::kSize),
                  .threads = kThreads,
                  .pdl = gpu.hopper},
                 product, stride, plan.splits);
  });
}

}  // namespace opkiln::kernels::gguf
