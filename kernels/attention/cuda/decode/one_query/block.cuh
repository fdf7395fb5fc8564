// A block of the one-query kernel: its shared memory, and its place in the work.
#pragma once

#include "kernels/attention/plan.h"
#include "kernels/cuda/ptx/mbarrier.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/types.cuh"

namespace opkiln::kernels::attention::one_query {

inline constexpr int kWarps = OneQuery::kWarps;
inline constexpr int kKeys = OneQuery::kTileKeys;

template <int kDim>
struct Storage {
  static constexpr int kTiles = OneQuery::round_tiles(kDim);
  static constexpr int kM16 = max(kDim / 16 / kWarps, 1);  // tiles of V's columns for a warp
  static constexpr int kPitch = 2 * kDim + 16;             // the padding avoids bank conflicts

  uint8_t keys[kTiles][kKeys][kPitch];
  uint8_t values[kTiles][kKeys][kPitch];
  uint2 weights[kTiles][cuda::kWarpSize];  // as B operands
  float4 states[kTiles][4];                // the maximum and the sum of two heads
  // What arrives from each block for each warp here: its states, and then its accumulators.
  float4 parts[kWarps][1 + kM16][cuda::kWarpSize];
  ptx::Mbarrier arrived[kWarps];
};

// What a block and its threads have, all of which is known before the previous kernel ends.
struct Place {
  __device__ Place(const Params& p, const OneQuery& plan)
      : warp(ptx::uniform_warp_index()),
        lane(threadIdx.x % cuda::kWarpSize),
        splits(1 << plan.splits_log2),
        split(blockIdx.x & (splits - 1)) {
    const int task = blockIdx.x >> plan.splits_log2;
    const int head_tile = task % plan.head_tiles;
    sequence = task / plan.head_tiles;
    kv_head = head_tile % p.kv_heads;
    first_head = kv_head * p.group + head_tile / p.kv_heads * 8;
    heads = (kv_head + 1) * p.group - first_head;
  }

  __device__ int owner() const { return warp & (splits - 1); }  // of this warp's columns
  __device__ int quad() const { return lane / 4; }
  __device__ int quarter() const { return lane % 4; }

  int warp;
  unsigned lane;
  int splits;
  int split;
  int sequence;
  int kv_head;
  int first_head;
  int heads;  // from there to the end of the group
};

}  // namespace opkiln::kernels::attention::one_query
