// Stores a block's results, or with several splits its partial sums.
#pragma once

#include "kernels/gguf/cuda/transposed/block.cuh"

namespace opkiln::kernels::gguf {

// By the consumers, once the producers have no more to write.
template <class T, class Mma>
__device__ __forceinline__ void store_transposed(const TransposedParams& p,
                                                 const TransposedPlan& plan,
                                                 const TransposedJob& job, const Mma& mma,
                                                 uint8_t* shared) {
  if (plan.splits > 1) {
    const int stride = plan.column_tiles * kTileK;
    float* partial = static_cast<float*>(p.workspace) +
                     (job.split * p.rows + job.group.first) * int64_t{stride} +
                     job.k_tile * kTileK + threadIdx.x % 4 * 2;
    return mma.for_each_pair([&](int row, int piece, float first, float second) {
      if (row < job.group.rows)
        *reinterpret_cast<float2*>(partial + row * stride + 8 * piece) = {first, second};
    });
  }
  // The results pass through shared memory, so that a warp stores whole rows.
  constexpr int kBarrier = 2;
  const auto piece_at = [&](int row, int piece) {
    return shared + piece / 8 * TransposedMemory<Mma>::kGradientBytes + cuda::swizzled(row, piece);
  };
  const int warp = threadIdx.x % kTransposedThreads / cuda::kWarpSize;
  const int lane = threadIdx.x % cuda::kWarpSize;
  const int own_x_row = job.x_row_of(p, warp + 8 * lane);
  ptx::bar_sync(kTransposedThreads, kBarrier);
  mma.for_each_pair([&](int row, int piece, float first, float second) {
    *reinterpret_cast<uint32_t*>(piece_at(row, piece) + threadIdx.x % 4 * 4) =
        cuda::pack_half2<T>(first, second);
  });
  ptx::bar_sync(kTransposedThreads, kBarrier);
#pragma unroll 4
  for (int row = warp; row < job.group.rows; row += 8) {
    const int64_t x_row = __shfl_sync(cuda::kAllLanes, own_x_row, row / 8);
    const int column = job.k_tile * kTileK + 8 * lane;
    if (column >= p.weight.columns) continue;
    *reinterpret_cast<uint4*>(static_cast<T*>(p.out) + x_row * p.weight.columns + column) =
        *reinterpret_cast<uint4*>(piece_at(row, lane));
  }
}

}  // namespace opkiln::kernels::gguf
