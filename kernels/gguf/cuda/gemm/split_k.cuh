// The GEMM's split-K reduction. A thread adds up the partial sums of four neighbouring weight rows,
// in the order of the splits, and takes them through the epilogue.
//
// Where the card can hold all splits at once as clusters, the sums stay in shared memory. Otherwise
// they go through the workspace to split_k_reduce.cu.
#pragma once

#include "kernels/cuda/ptx/cluster.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/gguf/cuda/gemm/store.cuh"

namespace opkiln::kernels::gguf {

// `sums_of(split)` points to the four, from weight row `first` on.
template <class T, int kSplitsAtOnce, class SumsOf>
__device__ __forceinline__ void reduce_four(const GemmParams& p, int64_t x_row, int first,
                                            int splits, SumsOf sums_of) {
  using Four = cuda::Pack<float>;
  if (first >= p.weight.rows) return;
  const bool has_both = first + 2 < p.weight.rows;
  const Epilogue<T> low(p, x_row, first);
  const Epilogue<T> high(p, x_row, has_both ? first + 2 : first);
  const auto low_bias = low.load_bias(0);
  const auto high_bias = high.load_bias(0);
  Four total = {};
#pragma unroll 1
  for (int start = 0; start < splits; start += kSplitsAtOnce) {
    Four parts[kSplitsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce; ++i) {
      if (start + i < splits) parts[i] = cuda::load_pack(sums_of(start + i));
    }
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce * Four::kSize; ++i)
      total.values[i % 4] += parts[i / 4].values[i % 4];
  }
  low.store(0, low.values({total.values[0], total.values[1]}, low.load_scale(), low_bias));
  if (has_both)
    high.store(0, high.values({total.values[2], total.values[3]}, high.load_scale(), high_bias));
}

// Of a block's sums for one row of x. The padding avoids bank conflicts.
inline constexpr int kSumPitch = GemmPlan::kWeightRows + 4;

// By the `warps` consumers of each block, after their only job. A warp takes a row of x.
template <class T, class Mma>
__device__ __forceinline__ void reduce_in_cluster(const GemmParams& p, const GemmPlan& plan,
                                                  const GemmJob& job, const Mma& mma, float* sums,
                                                  int warps) {
  ptx::bar_sync(warps * cuda::kWarpSize);  // The sums take the place of the operands.
  float* own = sums + threadIdx.x % 4 * 2 * kSumPitch + threadIdx.x / 4 * 2;
#pragma unroll
  for (int i = 0; i < Mma::kXRows / 4; ++i)
    *reinterpret_cast<float2*>(own + lane_x_row(i) * kSumPitch) = lane_sums(mma, i);
  ptx::barrier_cluster_sync();
  const int first = threadIdx.x % cuda::kWarpSize * 4;
#pragma unroll 1
  for (int x_row = threadIdx.x / cuda::kWarpSize * plan.splits + job.split; x_row < job.x_rows;
       x_row += warps * plan.splits) {
    reduce_four<T, 4>(
        p, job.first_x_row + x_row, job.first_row + first, plan.splits,
        [&](int split) { return ptx::mapa(split, sums + x_row * kSumPitch + first); });
  }
  ptx::barrier_cluster_sync_relaxed();  // The others may still read these sums.
}

}  // namespace opkiln::kernels::gguf
