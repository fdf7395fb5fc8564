// Takes a GEMM tile's accumulators to the epilogue, or to the workspace if K is split without a
// cluster.
//
// Lane 4 * g + t of a warp has its weight rows 2g and 2g + 1, and in each n8 tile the rows 2t and
// 2t + 1 of x:
//
//                 x row 2t   2t + 1  |  8 + 2t   8 + 2t + 1  | ...
//   row 2g          acc[0]   acc[1]  |  acc[4]   acc[5]
//   row 2g + 1      acc[2]   acc[3]  |  acc[6]   acc[7]
#pragma once

#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/cuda/ptx/opaque.cuh"
#include "kernels/gguf/cuda/epilogue.cuh"
#include "kernels/gguf/cuda/scheduler.cuh"

namespace opkiln::kernels::gguf {

// The i-th row of x that a lane has, counted from its first, and its accumulators for that row.
__device__ constexpr int lane_x_row(int i) { return i / 2 * 8 + i % 2; }
template <class Mma>
__device__ __forceinline__ float2 lane_sums(const Mma& mma, int i) {
  return {mma.result(i / 2 * 4 + i % 2), mma.result(i / 2 * 4 + i % 2 + 2)};
}

// A thread takes one row of x.
template <class T>
__device__ __forceinline__ void prefetch_bias(const GemmParams& p, const GemmJob& job) {
  const int64_t x_row = job.first_x_row + threadIdx.x;
  if (threadIdx.x >= job.x_rows) return;
  const T* row = static_cast<const T*>(p.bias) + x_row * p.bias_stride;
  ptx::prefetch_l2(row + job.first_row);
  ptx::prefetch_l2(row + min(job.first_row + GemmPlan::kWeightRows, p.weight.rows) - 1);
}

// `row` is the first of this lane's two weight rows.
template <class T, class Mma>
__device__ __forceinline__ void store_results(const GemmParams& p, const GemmPlan& plan,
                                              const GemmJob& job, int64_t row, const Mma& mma) {
  const int64_t first_x_row = job.first_x_row + threadIdx.x % 4 * 2;
  const int x_rows = job.x_rows - threadIdx.x % 4 * 2;
  const auto for_each_x_row = [&](auto store, int begin = 0, int end = Mma::kXRows / 4) {
#pragma unroll
    for (int i = begin; i < end; ++i) {
      if (lane_x_row(i) < x_rows) store(lane_x_row(i), lane_sums(mma, i));
    }
  };
  if (plan.splits > 1) {
    const int stride = plan.weight_tiles * GemmPlan::kWeightRows;
    float* partial =
        static_cast<float*>(p.workspace) + (job.split * p.rows + first_x_row) * stride + row;
    return for_each_x_row(
        [&](int x_row, float2 acc) { *reinterpret_cast<float2*>(partial + x_row * stride) = acc; });
  }
  if (row >= p.weight.rows) return;

  const Epilogue<T> epilogue(p, first_x_row, row, job.expert);
  const float2 scale = epilogue.load_scale();
  if (p.is_gated) {
    const auto bias = epilogue.load_bias(0);
    // Inside the test of the row, each gate would wait out the latency of the one before.
    float results[Mma::kXRows / 4];
#pragma unroll
    for (int i = 0; i < Mma::kXRows / 4; ++i) {
      results[i] = epilogue.gated(epilogue.values(lane_sums(mma, i), scale, bias));
      ptx::make_opaque(results[i]);
    }
#pragma unroll
    for (int i = 0; i < Mma::kXRows / 4; ++i) {
      if (lane_x_row(i) < x_rows) epilogue.store_gated(lane_x_row(i), results[i]);
    }
    return;
  }
  if (!epilogue.can_vectorize()) {
    return for_each_x_row([&](int x_row, float2 acc) {
      epilogue.store_plain(x_row, epilogue.values(acc, scale, epilogue.load_bias(x_row)));
    });
  }
  // A store could change the bias for all that the compiler knows, so the loads go in batches.
  constexpr int kBatch = Mma::kXRows % 128 == 0 ? 32 : Mma::kXRows / 4;
  const int biased_rows = p.bias == nullptr ? 0 : x_rows;
#pragma unroll
  for (int begin = 0; begin < Mma::kXRows / 4; begin += kBatch) {
    cuda::Half2<T> biases[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (lane_x_row(begin + i) < biased_rows)
        biases[i] = epilogue.load_bias_vector(lane_x_row(begin + i));
    }
    for_each_x_row(
        [&](int x_row, float2 acc) {
          const cuda::Half2<T> bias = biases[x_row / 8 * 2 + x_row % 2 - begin];
          epilogue.store_vector(x_row, epilogue.values(acc, scale, {bias.x, bias.y}));
        },
        begin, begin + kBatch);
  }
}

}  // namespace opkiln::kernels::gguf
