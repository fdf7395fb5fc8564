// The product as its definition reads: one thread for each output. It also serves float64.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/matmul/launchers.h"

namespace opkiln::kernels::matmul {
namespace {

constexpr int kThreads = 256;
// Short runs are summed first, so that rounding errors grow far more slowly with K.
constexpr int64_t kRun = 64;

template <class T>
__global__ void __launch_bounds__(kThreads) gemm_naive(const Params params) {
  const auto [batch, m, n, k] = params.shape;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= batch * m * n) return;
  const auto row_of = [&](const Operand& operand, int64_t row) {
    return static_cast<const T*>(operand.data) +
           index / (params.shape.m * params.shape.n) * operand.batch_stride +
           row * operand.row_stride;
  };
  const T* a = row_of(params.a, index / n % m);
  const T* b = row_of(params.b, index % n);

  Compute<T> sum = 0;
  for (int64_t start = 0; start < k; start += kRun) {
    Compute<T> run = 0;
    for (int64_t kk = start; kk < min(start + kRun, k); ++kk) {
      run += Compute<T>(a[kk * params.a.k_stride]) * Compute<T>(b[kk * params.b.k_stride]);
    }
    sum += run;
  }
  static_cast<T*>(params.out)[index] = T(sum);
}

}  // namespace

void launch_plain(const Params& params, Stream stream) {
  const int64_t outputs = params.shape.batch * params.shape.m * params.shape.n;
  cuda::Floats::dispatch_with_float64(params.dtype, [&]<class T>() {
    cuda::launch(gemm_naive<T>,
                 {.action = "matmul",
                  .stream = stream,
                  .blocks = ceil_div<int64_t>(outputs, kThreads),
                  .threads = kThreads},
                 params);
  });
}

}  // namespace opkiln::kernels::matmul
