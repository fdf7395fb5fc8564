// Multiplies a few rows of x by a quantized weight, at the speed at which the weight can be read.
//
// A block owns some tiles of 16 weight rows, over their whole depth. The warps of a team take
// neighbouring spans, and keep their part of x in registers while they go through the tiles, teams
// taking turns; then all move on to the next spans. In each such phase other threads pass first x
// and then the tiles through a ring (producer.cuh). Each warp keeps its own sums, which are added
// in a fixed order at the end.
//
// On Hopper a block starts as soon as the previous kernel leaves it room, and has L2 fetch its
// first tiles while that kernel ends. Where x would be as much to read as the tiles, a cluster of
// two blocks shares twice as many, and each takes half of their depth.
#pragma once

#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/gguf/cuda/gemv/reduce.cuh"
#include "kernels/gguf/cuda/gemv/two_row_mma.cuh"
#include "kernels/gguf/cuda/gemv/mma.cuh"
#include "kernels/gguf/cuda/gemv/producer.cuh"

namespace opkiln::kernels::gguf {

template <class T, int kXRows>
inline constexpr int kMostWarps = FewRowsPlan::most_warps(sizeof(T), ceil_div(kXRows, 8), true);

template <class Format, class T, int kXRows>
__device__ __forceinline__ void multiply_steps(const Product& p, const FewRowsPlan& plan,
                                               const Assignment& mine, StepRing ring,
                                               RowNorm norm) {
  const WarpSums sums(ring.end(), plan);
  using Spans =
      std::conditional_t<kXRows == 2, PairProduct<Format, T>, SpanProduct<Format, T, kXRows>>;
  constexpr int kOctets = Spans::kOctets;
  constexpr bool kCanNormalize = std::is_same_v<T, __nv_bfloat16>;
  const int warp = threadIdx.x / cuda::kWarpSize;
  const int span = warp % plan.spans;
  int steps_to_skip = warp / plan.spans;
  const int quad = threadIdx.x % cuda::kWarpSize / 4;
#pragma unroll 1
  for (int tile = 0; tile < mine.tiles; ++tile) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (sums.has(octet)) sums.at(tile, warp, octet) = {};
    }
  }

  __syncwarp();

  // Rows 8 and 16 apart have the same shift, because the stride is even.
  uint32_t source = reinterpret_cast<uintptr_t>(p.weight.data) +
                    (mine.first_row + quad) * p.weight.row_stride +
                    mine.first_column / kSpan * kSpanBytes<Format>;
  if (p.norm_weight != nullptr && blockIdx.x == 0 && threadIdx.x * 64 < p.weight.columns)
    ptx::prefetch_line(static_cast<const T*>(p.norm_weight) + threadIdx.x * 64);
  Spans spans;
  cuda::await_previous_kernel();  // which sleeps, where waiting for the ring would spin
  FewResults<T, kMostWarps<T, kXRows>> results(p, plan, mine);
  for (int column = mine.first_column + span * kSpan; column - span * kSpan < mine.end_column;
       column += plan.spans * kSpan, source += plan.spans * kSpanBytes<Format>) {
    const bool has_span = column < mine.end_column;
    const bool normalizes = kCanNormalize && p.norm_weight != nullptr && has_span;
    RowNorm::Weights weights;
    if (normalizes) weights.load(p, column);
#pragma unroll 1
    for (int first = 0; first < mine.x_rows; first += plan.x_rows_per_step) {
      const uint8_t* stage = ring.await_full() + span * kSpan * sizeof(T);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const unsigned row = Spans::x_row(octet) - first;
        if (has_span && row < lesser(plan.x_rows_per_step, mine.x_rows - first))
          spans.load(octet, stage + row * plan.x_pitch);
      }
      ring.release();
    }
    if constexpr (kCanNormalize) {
#pragma unroll
      for (int octet = 0; octet < kOctets && normalizes; ++octet) {
        if (warp < plan.spans) norm.add_squares<Spans>(spans.x(octet), span, octet);
        weights.apply<Spans>(spans.x(octet));
      }
    }
    spans.prepare();

    const int offset = quad * plan.pitch + span * kSpanBytes<Format> +
                       (kAlignment<Format> < 16 ? source % 16 : 0);
#pragma unroll 1
    for (int tile = 0; tile < mine.tiles; ++tile) {
      const typename Spans::Row upper{ring.await_full() + offset, threadIdx.x % 4};
      const bool is_my_turn = steps_to_skip == 0;
      steps_to_skip = (is_my_turn ? plan.teams : steps_to_skip) - 1;
      if (is_my_turn && has_span) {
        const typename Spans::Row lower = upper.skip(8 * plan.pitch);
        if constexpr (kXRows == 2) {
          sums.single(tile, warp) += spans.multiply(upper, lower) * Spans::kUnit;
        } else {
          float products[kOctets][4];
          spans.multiply(upper, lower, products);
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet) {
            if (!sums.has(octet)) continue;
            WarpSums::Four total = sums.at(tile, warp, octet);
#pragma unroll
            for (int i = 0; i < 4; ++i)
              total.values[i] = fmaf(products[octet][i], Spans::kUnit, total.values[i]);
            sums.at(tile, warp, octet) = total;
          }
        }
      }
      ring.release();
    }
  }
  results.store(sums, norm);
}

// What block `index` of a product does.
template <class Format, class T, int kXRows>
__device__ __forceinline__ void run_block(const Product& p, const FewRowsPlan& plan, int index) {
  extern __shared__ __align__(16) uint8_t shared[];
  const StepRing ring(shared, plan);
  const RowNorm norm(shared);
  ring.init();
  if (p.norm_weight != nullptr) norm.clear();
  __syncthreads();

  // The passes of one block are neighbours, so all but the first find the weight in L2.
  const int split = index & (plan.splits - 1);
  const int pass = index >> (plan.splits - 1);
  const int block = pass / plan.passes;
  const int first_x_row = pass % plan.passes * kXRows;
  const Assignment mine{
      .first_row =
          (block * plan.tiles + lesser(block, plan.longer_blocks)) * FewRowsPlan::kTileRows,
      .tiles = plan.tiles + (block < plan.longer_blocks),
      .first_x_row = first_x_row,
      .x_rows = lesser<int>(kXRows, p.rows - first_x_row),
      .split = split,
      .first_column = split * plan.split_columns,
      .end_column = lesser<int>((split + 1) * plan.split_columns, p.weight.columns)};

  const int warp = ptx::uniform_warp_index();
  if (warp < plan.warps()) return multiply_steps<Format, T, kXRows>(p, plan, mine, ring, norm);
  if (warp * cuda::kWarpSize >= plan.threads()) return;
#if __CUDA_ARCH__ >= 900
  if (plan.copies_in_bulk) {
    if (ptx::is_elected()) feed_steps<Format, T, true>(p, plan, mine, ring);
    return;
  }
#endif
  feed_steps<Format, T, false>(p, plan, mine, ring);
}

template <class T, int kXRows>
inline constexpr int kMostThreads = FewRowsPlan::most_threads(sizeof(T), ceil_div(kXRows, 8));

// Calls `body.operator()<kXRows>()`.
template <class T, class Body>
void dispatch_x_rows(const FewRowsPlan& plan, Body body) {
  if constexpr (sizeof(T) == 2) {
    if (plan.pairs == 1) return body.template operator()<2>();
    if (plan.octets == 2) return body.template operator()<16>();
  }
  body.template operator()<8>();
}

inline cuda::Launch launch_for(const FewRowsPlan& plan, const Gpu& gpu, Stream stream) {
  return {.action = "gguf_linear",
          .stream = stream,
          .blocks = int64_t{plan.blocks} * plan.passes * plan.splits,
          .threads = plan.threads(),
          .shared_bytes = plan.shared_bytes,
          .cluster_size = plan.splits > 1 ? plan.splits : 0,
          .starts_early = gpu.hopper};
}

}  // namespace opkiln::kernels::gguf
