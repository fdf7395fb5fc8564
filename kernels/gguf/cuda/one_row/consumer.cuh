// The warps of the one-row GEMV that multiply.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/gguf/cuda/one_row/block.cuh"
#include "kernels/gguf/cuda/one_row/mma.cuh"
#include "kernels/gguf/cuda/row_copy.cuh"

namespace opkiln::kernels::gguf {

// One K tile of a warp, which it multiplies by each of its tiles.
struct alignas(OneRowPlan::kPhaseBytes) Phase {
  int x_offset;
  unsigned stage_offset : 16;  // within a row
  unsigned skipped : 4;        // the low bits of the stage's distance from a row's start
  unsigned is_last : 1;
  unsigned repeated : 11;  // columns over 32 that the K tile before has had
  float weight;
  int scale_offset;  // or one of the two below

  static constexpr int kUnscaled = -1;
  static constexpr int kIdle = -2;  // past the row's end, or of a skipped expert
};

// What a warp works out before x is ready. Its addresses are of shared memory, and for this lane.
struct OneRowWarp {
  __device__ OneRowWarp(const OneRowBlock& block, uint8_t* shared, int warp, int warp_group,
                        Choice own)
      : block(block),
        part(block.part_of(warp_group)),
        warp_group(warp_group),
        split(warp - warp_group * block.part().splits),
        start(ptx::uniform(ptx::shared_address(shared))),
        table(start + block.p.table_offset + warp * block.p.warp_phases * sizeof(Phase)),
        lane(kept(threadIdx.x % cuda::kWarpSize)) {
    const int term = block.is_sum() ? warp : split;
    sum = start + sizeof(OneRowBarriers) +
          block.first_tile(warp_group) * OneRowPlan::kTileSumBytes +
          lane / 4 * OneRowPlan::kPairSumBytes + 8 * term + lane % 2 * 4;

    // A lane for each phase.
    const int turn = int(lane) / part.phases;
    const int rank = block.first_rank(warp_group) + turn * block.part().warp_groups;
    const int first = (lane - turn * part.phases) * part.splits;
    const int k_tile = first + split;
    const int column = min(k_tile * kTileK, block.p.columns - kTileK);
    const int expert = __shfl_sync(cuda::kAllLanes, own.expert, rank);
    const bool is_scaled = block.is_sum() && part.scale[0] != nullptr;
    const bool exists = rank < block.end_rank(warp_group);
    const Phase phase{
        .x_offset = (block.is_sum() ? rank * block.p.columns : 0) + column,
        .stage_offset = unsigned(part.bytes_before(k_tile) - part.bytes_before(first)),
        .skipped = unsigned(part.bytes_before(first)) % 16,
        .is_last = __ballot_sync(cuda::kAllLanes, exists) >> lane == 1,
        .repeated = unsigned(k_tile * kTileK - column) / 32,
        .weight = __shfl_sync(cuda::kAllLanes, own.weight, rank),
        .scale_offset = k_tile >= block.p.k_tiles || expert < 0 ? Phase::kIdle
                        : is_scaled ? 2 * (expert * part.pairs + block.first_pair)
                                    : Phase::kUnscaled};
    if (exists) shared_at<Phase>(table)[lane] = phase;
    __syncwarp();
  }

  const OneRowBlock& block;
  const OneRowPart& part;
  int warp_group;
  int split;
  uint32_t start;
  uint32_t table;
  unsigned lane;
  uint32_t sum;
};

// In a sum of experts, each warp group's first warp starts its sums with their biases, and the
// first warp group's with the residual too.
template <class T>
__device__ __forceinline__ void start_sums(const OneRowWarp& w, Choice own) {
  const OneRowBlock& block = w.block;
  const OneRowPart& part = w.part;
#pragma unroll 1
  for (int tile = 0; tile < part.tiles; ++tile) {
    const int row =
        2 * (block.first_pair + min<int>(8 * tile + w.lane / 4, block.pairs - 1)) + w.lane % 2;
    float total = w.warp_group == 0 && block.p.residual != nullptr
                      ? float(static_cast<const T*>(block.p.residual)[row])
                      : 0;
#pragma unroll 1
    for (int rank = block.first_rank(w.warp_group); rank < block.end_rank(w.warp_group);
         rank += block.part().warp_groups) {
      const int expert = __shfl_sync(cuda::kAllLanes, own.expert, rank);
      const int64_t at = int64_t{expert} * 2 * part.pairs + row;
      if (expert >= 0 && part.scale[0] != nullptr) ptx::prefetch_l2(part.scale[0] + at);
      const float bias = expert >= 0 && part.bias[0] != nullptr
                             ? float(static_cast<const T*>(part.bias[0])[at])
                             : 0;
      total = fmaf(bias, __shfl_sync(cuda::kAllLanes, own.weight, rank), total);
    }
    if (w.lane % 4 < 2) *shared_at<float>(w.sum + tile * OneRowPlan::kTileSumBytes) = total;
  }
}

// x times the norm's weight, rounded once. The norm's scale waits for the epilogue.
template <Share kShare>
__device__ __forceinline__ void apply_norm(const OneRowPlan& p, unsigned column, uint2 (&x)[2]) {
  if (p.has_float32_norm) {
    const auto times = [](uint32_t bits, uint2 weights) {
      return cuda::pack_half2<__nv_bfloat16>(
          math::float_of(bits << 16) * math::float_of(weights.x),
          math::float_of(bits & 0xffff0000) * math::float_of(weights.y));
    };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto [first, second] =
          XShare<kShare, uint2>::load(static_cast<const float*>(p.norm_weight) + column, i, 0);
      x[i] = {times(x[i].x, first), times(x[i].y, second)};
    }
  } else {
    const auto times = [](uint32_t bits, uint32_t weights) {
      const __nv_bfloat162 product = __hmul2(reinterpret_cast<__nv_bfloat162&>(bits),
                                             reinterpret_cast<__nv_bfloat162&>(weights));
      return reinterpret_cast<const uint32_t&>(product);
    };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto [first, second] = XShare<kShare, uint32_t>::load(
          static_cast<const uint16_t*>(p.norm_weight) + column, i, 0);
      x[i] = {times(x[i].x, first), times(x[i].y, second)};
    }
  }
}

// Registers are few, and a spilled one may come back from L2, so the loops keep little state.
template <class Format, class T>
__device__ __forceinline__ void consume(const OneRowWarp& w) {
  using Mma = OneRowMma<Format, T>;
  constexpr Share kShare = kCompactShare<Format>;
  constexpr int kQuarterColumns = kShare == Share::kFragment ? 2 : kShare == Share::kEights ? 8 : 4;
  const OneRowBlock& block = w.block;
  const OneRowPlan& p = block.p;
  const OneRowPart& part = w.part;
  const auto own_column = [&](unsigned first) {
    return first + w.lane / 4 * 32 + w.lane % 4 * kQuarterColumns;
  };
  // Each phase's x is asked for while the one before it is in use.
  uint2 next[2];
  const auto ask_for = [&](unsigned column) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto [first, second] =
          XShare<kShare, uint32_t>::load(static_cast<const T*>(p.x) + column, i, 0);
      next[i] = {first, second};
    }
  };
  const uint32_t full = ptx::uniform(w.start + 8 * w.warp_group * part.stages);
  const uint32_t done =
      ptx::uniform(w.start + offsetof(OneRowBarriers, done) + 8 * block.first_tile(w.warp_group));
  const uint32_t rows = kept(w.start + block.stage_offset(w.warp_group) + w.lane / 4 * part.pitch);
  const uint32_t sums = kept(w.sum);
  // The low bits of the distance from the first pair to this lane's first.
  const uint32_t source =
      kept(unsigned(block.first_pair + 8 * block.first_tile(w.warp_group) + w.lane / 4) *
           part.pair_stride);
  int stage = 0;
  uint32_t parity = 0;
  uint32_t at = ptx::uniform(w.table);
  const unsigned first_column = kept(own_column(shared_at<Phase>(at)->x_offset));
  cuda::pdl_wait();
  ask_for(first_column);
#pragma unroll 1
  for (;; at += sizeof(Phase)) {
    const uint4 words = *shared_at<uint4>(at);
    const auto phase = reinterpret_cast<const Phase&>(words);
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      if (p.norm_weight != nullptr) apply_norm<kShare>(p, own_column(phase.x_offset), next);
    }
    if (w.lane / 4 < phase.repeated) next[0] = next[1] = {};
    Mma mma;
    mma.take(next);
    const bool is_last = phase.is_last;
    if (!is_last) ask_for(own_column(shared_at<Phase>(at)[1].x_offset));
    const bool stores = phase.scale_offset != Phase::kIdle && w.lane % 4 < 2;
    const uint32_t own = rows + phase.stage_offset;
    int tile = 0;  // from the warp group's first
#pragma unroll 1
    do {
      float factor = phase.weight;
      if (phase.scale_offset >= 0)
        factor *= part.scale[0][min<int>(
            phase.scale_offset + 16 * tile + w.lane / 4 * 2 + w.lane % 2, p.last_scale)];
      shared_at<ptx::Mbarrier>(full)[stage].wait(parity);
      const uint32_t moved = source + 8 * tile * part.pair_stride + phase.skipped;
      const auto reader = [&](int offset, const uint8_t* first) {
        const uint32_t shift =
            kAlignment<Format> == 16 ? 0 : (moved + reinterpret_cast<uintptr_t>(first)) % 16;
        return
            typename Mma::Row{shared_at<uint8_t>(own + stage * part.stage_bytes + offset + shift),
                              w.lane % 4, shared_at<uint8_t>(w.start + part.codebook_offset)};
      };
      const float product = mma.multiply(reader(0, part.rows[0]),
                                         reader(part.lower_offset, part.rows[!part.joins_pairs]));
      float* sum = shared_at<float>(sums + tile * OneRowPlan::kTileSumBytes);
      if (stores) *sum = fmaf(product * mma.kUnit, factor, *sum);
      if (is_last) shared_at<ptx::Mbarrier>(done)[tile].arrive();
      shared_at<ptx::Mbarrier>(full)[OneRowPlan::kMaxStages + stage].arrive();
      if (++stage == part.stages) {
        stage = 0;
        parity ^= 1;
      }
      tile += part.tile_step;
    } while (tile < part.tiles);
    if (is_last) return;
  }
}

}  // namespace opkiln::kernels::gguf
