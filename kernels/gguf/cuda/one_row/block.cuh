// A block's place in a launch of the one-row GEMV, and its shared memory.
#pragma once

#include "kernels/cuda/pipeline.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/gguf/plan/one_row.h"

namespace opkiln::kernels::gguf {

// ptxas cannot compute a shuffle's result anew, and would otherwise do that with slow reads of
// special registers at each use.
__device__ __forceinline__ uint32_t kept(uint32_t value) {
  return __shfl_xor_sync(cuda::kAllLanes, value, 0);
}

template <class Value>
__device__ __forceinline__ Value* shared_at(uint32_t address) {
  return static_cast<Value*>(__cvta_shared_to_generic(address));
}

// What lane r knows of the expert of rank r. One that is skipped has the number -1.
struct Choice {
  int expert = 0;
  float weight = 1;
};

// The start of shared memory. The sums follow, as [tile][pair][warp][upper, lower].
struct OneRowBarriers {
  cuda::Pipeline<OneRowPlan::kMaxStages> pipeline;  // warp group by warp group
  ptx::Mbarrier done[OneRowPlan::kMaxTiles];        // once a tile's sums are complete
};
static_assert(sizeof(OneRowBarriers) == OneRowPlan::kBarrierBytes);

struct OneRowBlock {
  __device__ explicit OneRowBlock(const OneRowPlan& p) : p(p) {
#pragma unroll
    for (const int end : p.ends) index += blockIdx.x >= end;
    const OneRowPart& own = part();
    const int block = int(blockIdx.x) - own.first_block;
    const int place = block % own.blocks;
    const bool has_shared_expert = p.mode == OneRowMode::kGatedExpert && index > 0;
    rank = has_shared_expert ? p.choice.top_k : block / own.blocks;
    first_pair = place * own.block_pairs + min(place, own.longer_blocks);
    pairs = own.block_pairs + (place < own.longer_blocks);
    warp_groups = own.warp_groups + (is_sum() ? p.part_count - 1 : 0);
  }

  __device__ const OneRowPart& part() const { return p.parts[index]; }
  __device__ bool is_sum() const { return p.mode == OneRowMode::kExpertSum; }

  // The rest are of a warp group.
  __device__ bool is_shared(int warp_group) const {
    return is_sum() && warp_group == p.parts[0].warp_groups;
  }
  __device__ const OneRowPart& part_of(int warp_group) const {
    return p.parts[index + is_shared(warp_group)];
  }
  // It has every `part().warp_groups`-th expert from the first rank on.
  __device__ int first_rank(int warp_group) const {
    return !is_sum() ? rank : is_shared(warp_group) ? p.choice.top_k : warp_group;
  }
  __device__ int end_rank(int warp_group) const {
    return is_sum() ? p.choice.top_k + is_shared(warp_group) : rank + 1;
  }
  __device__ int first_tile(int warp_group) const { return is_sum() ? 0 : warp_group; }
  __device__ int stage_offset(int warp_group) const {
    const OneRowPart& own = part_of(warp_group);
    return own.stage_offset +
           (is_shared(warp_group) ? 0 : warp_group) * own.stages * own.stage_bytes;
  }

  const OneRowPlan& p;
  int index = 0;  // of its part
  int rank;       // of its expert, if it has just one
  int first_pair;
  int pairs;
  int warp_groups;
};

}  // namespace opkiln::kernels::gguf
