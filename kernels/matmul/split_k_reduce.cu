// The split-K reduction: adds up the partial sums in a fixed order.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/matmul/launchers.h"

namespace opkiln::kernels::matmul {
namespace {

constexpr int kThreads = 256;

// With many splits and few outputs, several lanes share an output.
__global__ void __launch_bounds__(kThreads)
    split_k_reduce(float* out, const float* partial, int64_t count, int splits, int lanes_log2) {
  cuda::pdl_wait();
  cuda::pdl_trigger();
  const int outputs_per_warp = cuda::kWarpSize >> lanes_log2;
  const int lane = threadIdx.x % cuda::kWarpSize;
  const int64_t warp = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / cuda::kWarpSize;
  const int64_t index = warp * outputs_per_warp + (lane & (outputs_per_warp - 1));

  // In double, so that the splits add no error of their own.
  double sum = 0;
  if (index < count) {
#pragma unroll 8
    for (int split = lane / outputs_per_warp; split < splits; split += 1 << lanes_log2)
      sum += partial[split * count + index];
  }
  for (int distance = outputs_per_warp; distance < cuda::kWarpSize; distance *= 2) {
    sum += __shfl_xor_sync(cuda::kAllLanes, sum, distance);
  }
  if (index < count && lane < outputs_per_warp) out[index] = static_cast<float>(sum);
}

}  // namespace

void launch_split_k_reduce(float* out, const float* partial, int64_t count, int64_t splits,
                           const Gpu& gpu, Stream stream) {
  int lanes_log2 = 0;
  while (lanes_log2 < 5 && splits >> lanes_log2 > 8 && count << lanes_log2 < 1024 * gpu.sms)
    ++lanes_log2;
  cuda::launch(split_k_reduce,
               {.action = "matmul",
                .stream = stream,
                .blocks = ceil_div<int64_t>(count << lanes_log2, kThreads),
                .threads = kThreads,
                .pdl = gpu.pdl},
               out, partial, count, static_cast<int>(splits), lanes_log2);
}

}  // namespace opkiln::kernels::matmul
