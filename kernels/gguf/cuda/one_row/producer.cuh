// The warps that bring the one-row GEMV's weights to shared memory.
//
// A stage holds a phase of one tile: the eight upper rows and then the lower ones, or eight pairs
// if those are contiguous. Each copy is widened to multiples of 16 bytes, so a row keeps its offset
// from those.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/tma.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/gguf/cuda/one_row/block.cuh"
#include "kernels/gguf/cuda/row_copy.cuh"

namespace opkiln::kernels::gguf {

// The rows that one stage takes.
struct TilePhase {
  __device__ TilePhase(const OneRowBlock& block, const OneRowPart& part, int expert, int tile,
                       int k_tile)
      : part(part), pairs(min(8, block.pairs - 8 * tile)) {
    const int skipped = part.bytes_before(k_tile);
    offset = expert * part.expert_stride + int64_t{block.first_pair + 8 * tile} * part.pair_stride +
             skipped;
    bytes = min((k_tile + part.splits) * part.k_tile_bytes, part.row_bytes) - skipped;
    bytes <<= part.joins_pairs;
  }

  // Calls `body(place_in_stage, first, bytes)` for every `step`-th copy.
  template <class Body>
  __device__ __forceinline__ void for_each_copy(int start, int step, Body body) const {
#pragma unroll 1
    for (int half = 0; half < 2 - part.joins_pairs; ++half) {
      const uint8_t* first = part.rows[half] + offset + start * part.pair_stride;
#pragma unroll 1
      for (int pair = start; pair < pairs; pair += step, first += step * part.pair_stride) {
        const int shift = reinterpret_cast<uintptr_t>(first) % 16;
        body((8 * half + pair) * part.pitch, first - shift, (shift + bytes + 15) & ~15);
      }
    }
  }

  const OneRowPart& part;
  int pairs;
  int64_t offset;
  int bytes;
};

__device__ __forceinline__ void fill(const TilePhase& step, uint8_t* stage, ptx::Mbarrier& full,
                                     bool only_prefetches) {
  const uint64_t policy = ptx::createpolicy(/*is_last_use=*/true);
#if __CUDA_ARCH__ >= 900
  if (step.part.uses_tma || only_prefetches) {
    if (!ptx::elect_sync()) return;
    if (only_prefetches) {
      return step.for_each_copy(0, 1, [&](int, const uint8_t* first, int bytes) {
        ptx::cp_async_bulk_prefetch(first, bytes, policy);
      });
    }
    int total = 0;
    step.for_each_copy(0, 1, [&](int place, const uint8_t* first, int bytes) {
      ptx::cp_async_bulk(stage + place, first, bytes, full, policy);
      total += bytes;
    });
    return full.arrive_expect_tx(total);
  }
#endif
  stage = ptx::non_uniform(stage);
  step.for_each_copy(threadIdx.x % cuda::kWarpSize / kRowLanes, cuda::kWarpSize / kRowLanes,
                     [&](int place, const uint8_t* first, int bytes) {
                       copy_own_pieces(stage + place, first, first_own_piece(first), bytes, policy);
                     });
  full.cp_async_arrive();
}

// The producers take each warp group's stages in turn. Lane r has the expert of rank r. A prefetch
// has L2 fetch the first round of the pipeline.
__device__ __forceinline__ void produce(const OneRowBlock& block, uint8_t* shared, int producer,
                                        int experts, bool only_prefetches) {
  auto& pipeline = reinterpret_cast<OneRowBarriers*>(shared)->pipeline;
  decltype(OneRowBarriers::pipeline)::State state;
  const OneRowPart& first = block.part();
  bool has_wrapped = false;
#pragma unroll 1
  for (int ranks = 0, k_tile = 0, tile = 0;; producer ^= 1) {
#pragma unroll 1
    for (int warp_group = producer; warp_group < block.warp_groups;
         warp_group += OneRowPlan::kProducers) {
      const int rank = block.first_rank(warp_group) + ranks;
      if (rank >= block.end_rank(warp_group)) continue;
      const OneRowPart& part = block.part_of(warp_group);
      const int expert = max(__shfl_sync(cuda::kAllLanes, experts, rank), 0);
      const TilePhase step(block, part, expert, tile + block.first_tile(warp_group), k_tile);
      const int stage = warp_group * part.stages + state.stage;
      if (has_wrapped) pipeline.producer_acquire({stage, state.parity});
      fill(step, shared + block.stage_offset(warp_group) + state.stage * part.stage_bytes,
           pipeline.full[stage], only_prefetches);
    }
    state.advance(first.stages);
    has_wrapped |= state.parity != 0;
    if (only_prefetches && has_wrapped) return;
    if ((tile += first.tile_step) < first.tiles) continue;
    tile = 0;
    if ((k_tile += first.splits) < block.p.k_tiles) continue;
    k_tile = 0;
    ranks += first.warp_groups;
    if (!block.is_sum() || ranks >= block.p.choice.top_k) return;
  }
}

}  // namespace opkiln::kernels::gguf
