// The GEMV's main loop: a few rows of x times a packed weight, on tensor cores, at the speed at
// which the weight can be read.
//
// A block owns some tiles of 16 weight rows over their whole K, and goes along K in phases. In a
// phase, each warp of a warp group keeps one K tile of x in registers, and the groups take the
// tiles in turn. With two groups of four warps:
//
//                 ◄──── phase 0 ────►  ◄──── phase 1 ────►
//   K tile          0    1    2    3     4    5    6    7
//   tile 0         w0   w1   w2   w3    w0   w1   w2   w3
//   tile 1         w4   w5   w6   w7    w4   w5   w6   w7
//
// In each phase producer.cuh passes first x and then the tiles through a pipeline. Each warp keeps
// its own accumulators, which reduce.cuh adds in a fixed order.
//
// With PDL a block starts as soon as the previous kernel leaves it room, and asks for its first
// tiles while that kernel ends. Where x would be as much to read as the tiles, a cluster of two
// blocks shares twice as many, and each takes half of their K (split-K).
#pragma once

#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/gguf/cuda/gemv/mma.cuh"
#include "kernels/gguf/cuda/gemv/producer.cuh"
#include "kernels/gguf/cuda/gemv/reduce.cuh"
#include "kernels/gguf/cuda/gemv/two_row_mma.cuh"

namespace opkiln::kernels::gguf {

template <class T, int kXRows>
inline constexpr int kMaxWarps = GemvPlan::max_warps(sizeof(T), ceil_div(kXRows, 8), true);

template <class Format, class T, int kXRows>
__device__ __forceinline__ void consume(const GemmParams& p, const GemvPlan& plan,
                                        const GemvJob& job, GemvStages pipeline,
                                        FusedRmsNorm norm) {
  const WarpAccumulators acc(pipeline.end(), plan);
  using Mma = std::conditional_t<kXRows == 2, TwoRowMma<Format, T>, WarpMma<Format, T, kXRows>>;
  constexpr int kN8Tiles = Mma::kN8Tiles;
  constexpr bool kCanNormalize = std::is_same_v<T, __nv_bfloat16>;
  const int warp = threadIdx.x / cuda::kWarpSize;
  const int k_tile = warp % plan.k_tiles;
  int steps_to_skip = warp / plan.k_tiles;
  const int quad = threadIdx.x % cuda::kWarpSize / 4;
  // In a single phase only one warp group meets a tile, so the groups need no terms of their own.
  const bool shares_terms = plan.terms < plan.warps();
  const int term = shares_terms ? k_tile : warp;
#pragma unroll 1
  for (int tile = shares_terms ? steps_to_skip : 0; tile < job.tiles;
       tile += shares_terms ? plan.warp_groups : 1) {
#pragma unroll
    for (int n8 = 0; n8 < kN8Tiles; ++n8) {
      if (acc.has(n8)) acc.at(tile, term, n8) = {};
    }
  }

  __syncwarp();

  // Rows 16 apart have the same shift, and so have rows 8 apart if the stride is even.
  uint32_t source = reinterpret_cast<uintptr_t>(p.weight.data) +
                    (job.first_row + quad) * p.weight.row_stride +
                    job.first_column / kTileK * kKTileBytes<Format>;
  if (p.norm_weight != nullptr && blockIdx.x == 0 &&
      threadIdx.x * (p.has_float32_norm ? 32 : 64) < p.weight.columns)
    ptx::prefetch_l2(static_cast<const uint8_t*>(p.norm_weight) + threadIdx.x * 128);
  copy_codebook<Format, HasSigns<Format>>(pipeline.codebook(), plan.warps() * cuda::kWarpSize);
  Mma mma;
  cuda::pdl_wait();  // which sleeps, where waiting for the pipeline would spin
  GemvReduction<T, kMaxWarps<T, kXRows>> results(p, plan, job);
  for (int column = job.first_column + k_tile * kTileK; column - k_tile * kTileK < job.end_column;
       column += plan.k_tiles * kTileK, source += plan.k_tiles * kKTileBytes<Format>) {
    const bool has_k_tile = column < job.end_column;
    const bool normalizes = kCanNormalize && p.norm_weight != nullptr && has_k_tile;
    FusedRmsNorm::Weights weights;
    if (normalizes) weights.load<kBestShare<Format>>(p, column);
#pragma unroll 1
    for (int first = 0; first < job.x_rows; first += plan.x_rows_per_step) {
      const uint8_t* stage = pipeline.consumer_wait() + k_tile * kTileK * sizeof(T);
#pragma unroll
      for (int n8 = 0; n8 < kN8Tiles; ++n8) {
        const unsigned row = Mma::x_row(n8) - first;
        if (has_k_tile && row < min(plan.x_rows_per_step, job.x_rows - first))
          mma.load(n8, stage + row * plan.x_pitch);
      }
      pipeline.consumer_release();
    }
    if constexpr (kCanNormalize) {
#pragma unroll
      for (int n8 = 0; n8 < kN8Tiles && normalizes; ++n8) {
        if (warp < plan.k_tiles) norm.add_squares<Mma>(mma.x(n8), k_tile, n8);
        if (p.has_float32_norm) [[unlikely]] {
          if (n8 == 0) weights.split();
          weights.apply<Mma, true>(mma.x(n8));
        } else {
          weights.apply<Mma, false>(mma.x(n8));
        }
      }
    }
    mma.prepare();

    const int offset = quad * plan.pitch + k_tile * kKTileBytes<Format> +
                       (kAlignment<Format> < 16 ? source % 16 : 0);
    const int to_lower =
        8 * plan.pitch + (kAlignment<Format> == 1
                              ? (source + 8 * uint32_t(p.weight.row_stride)) % 16 - source % 16
                              : 0);
#pragma unroll 1
    for (int tile = 0; tile < job.tiles; ++tile) {
      const GemvRow<Format> upper{pipeline.consumer_wait() + offset, threadIdx.x % 4,
                                  pipeline.codebook()};
      const bool is_my_turn = steps_to_skip == 0;
      steps_to_skip = (is_my_turn ? plan.warp_groups : steps_to_skip) - 1;
      if (is_my_turn && has_k_tile) {
        const GemvRow<Format> lower = upper.skip(to_lower);
        if constexpr (kXRows == 2) {
          acc.single(tile, term) += mma.multiply(upper, lower) * Mma::kUnit;
        } else {
          float products[kN8Tiles][4];
          mma.multiply(upper, lower, products);
#pragma unroll
          for (int n8 = 0; n8 < kN8Tiles; ++n8) {
            // Only the last n8 tile can be partial. A branch for the first costs Q4_0 5% at 16
            // rows.
            if (n8 == kN8Tiles - 1 && !acc.has(n8)) continue;
            WarpAccumulators::Four total = acc.at(tile, term, n8);
#pragma unroll
            for (int i = 0; i < 4; ++i)
              total.values[i] = fmaf(products[n8][i], Mma::kUnit, total.values[i]);
            acc.at(tile, term, n8) = total;
          }
        }
      }
      pipeline.consumer_release();
    }
  }
  results.store(acc, norm);
}

// What block `index` does.
template <class Format, class T, int kXRows>
__device__ __forceinline__ void run_block(const GemmParams& p, const GemvPlan& plan, int index) {
  extern __shared__ __align__(16) uint8_t shared[];
  const GemvStages pipeline(shared, kCodebookBytes<Format>, plan);
  const FusedRmsNorm norm(shared);
  pipeline.init();
  if (p.norm_weight != nullptr) norm.clear();
  __syncthreads();

  const GemvJob job = gemv_job<kXRows>(p, plan, index);
  const int warp = ptx::uniform_warp_index();
  if (warp < plan.warps()) {
#if __CUDA_ARCH__ >= 900
    if (plan.uses_tma && ptx::elect_sync()) start_weights<Format>(p, plan, job, pipeline, warp);
#endif
    return consume<Format, T, kXRows>(p, plan, job, pipeline, norm);
  }
  if (warp * cuda::kWarpSize >= plan.threads()) return;
#if __CUDA_ARCH__ >= 900
  if (plan.uses_tma) {
    if (ptx::elect_sync()) produce<Format, T, true>(p, plan, job, pipeline);
    return;
  }
#endif
  produce<Format, T, false>(p, plan, job, pipeline);
}

template <class T, int kXRows>
inline constexpr int kMaxThreads = GemvPlan::max_threads(sizeof(T), ceil_div(kXRows, 8));

inline cuda::Launch launch_for(const GemvPlan& plan, const Gpu& gpu, Stream stream) {
  return {.action = "gguf_linear",
          .stream = stream,
          .blocks = int64_t{plan.blocks} * plan.passes * plan.splits,
          .threads = plan.threads(),
          .shared_bytes = plan.shared_bytes,
          .cluster_size = plan.splits > 1 ? plan.splits : 0,
          .pdl = gpu.pdl};
}

}  // namespace opkiln::kernels::gguf
