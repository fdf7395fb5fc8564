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

// The start of shared memory. The sums follow, as [strip][pair][warp][upper, lower].
struct OneRowBarriers {
  cuda::Pipeline<OneRowPlan::kMaxStages> pipeline;  // team by team
  ptx::Mbarrier done[OneRowPlan::kMaxStrips];       // once a strip's sums are complete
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
    teams = own.teams + (is_sum() ? p.part_count - 1 : 0);
  }

  __device__ const OneRowPart& part() const { return p.parts[index]; }
  __device__ bool is_sum() const { return p.mode == OneRowMode::kExpertSum; }

  // The rest are of a team.
  __device__ bool is_shared(int team) const { return is_sum() && team == p.parts[0].teams; }
  __device__ const OneRowPart& part_of(int team) const { return p.parts[index + is_shared(team)]; }
  // It has every `part().teams`-th expert from the first rank on.
  __device__ int first_rank(int team) const {
    return !is_sum() ? rank : is_shared(team) ? p.choice.top_k : team;
  }
  __device__ int end_rank(int team) const {
    return is_sum() ? p.choice.top_k + is_shared(team) : rank + 1;
  }
  __device__ int first_strip(int team) const { return is_sum() ? 0 : team; }
  __device__ int stage_offset(int team) const {
    const OneRowPart& own = part_of(team);
    return own.stage_offset + (is_shared(team) ? 0 : team) * own.stages * own.stage_bytes;
  }

  const OneRowPlan& p;
  int index = 0;  // of its part
  int rank;       // of its expert, if it has just one
  int first_pair;
  int pairs;
  int teams;
};

}  // namespace opkiln::kernels::gguf
