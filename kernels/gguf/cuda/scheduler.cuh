// The tile schedulers: which rows of the weight, which rows of x and which part of K a block takes.
// The main loops know their place in the problem from these jobs alone.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {

// A block of the GEMV has one job: some neighbouring tiles of 16 weight rows.
struct GemvJob {
  int first_row;
  int tiles;
  int first_x_row;
  int x_rows;
  int split;
  int first_column;
  int end_column;
};

// The passes over one part of the weight are neighbours, so all but the first find it in L2.
template <int kXRows>
__device__ __forceinline__ GemvJob gemv_job(const GemmParams& p, const GemvPlan& plan, int index) {
  const int split = index & (plan.splits - 1);
  const int pass = index >> (plan.splits - 1);
  const int block = pass / plan.passes;
  const int first_x_row = pass % plan.passes * kXRows;
  return {.first_row = (block * plan.tiles + min(block, plan.longer_blocks)) * GemvPlan::kTileRows,
          .tiles = plan.tiles + (block < plan.longer_blocks),
          .first_x_row = first_x_row,
          .x_rows = min<int>(kXRows, p.rows - first_x_row),
          .split = split,
          .first_column = split * plan.split_columns,
          .end_column = min<int>((split + 1) * plan.split_columns, p.weight.columns)};
}

// One tile of the result, or one split of its K.
struct GemmJob {
  int64_t first_row;
  int64_t first_x_row;
  int x_rows;  // that exist
  int expert = 0;
  int split;
  int first_column;
  int end_column;  // a whole number of K tiles on

  // The splits of a tile are neighbours. Then come the weight's tiles, which are the smaller thing
  // to read again.
  __device__ GemmJob(const GemmParams& p, const GemmPlan& plan, int index)
      : first_row(int64_t{index / plan.splits % plan.weight_tiles} * GemmPlan::kWeightRows),
        first_x_row(int64_t{index / plan.splits / plan.weight_tiles} * plan.x_rows),
        x_rows(min<int64_t>(p.rows - first_x_row, plan.x_rows)),
        split(index % plan.splits),
        first_column(split * plan.k_tiles_per_split * kTileK),
        end_column(min(first_column + plan.k_tiles_per_split * kTileK,
                       round_up<int>(p.weight.columns, kTileK))) {}
};

__device__ __forceinline__ const uint8_t* weight_row(const GemmParams& p, int expert, int64_t row) {
  const GemmGroups& groups = p.groups;
  return p.weight.data + expert * groups.expert_stride +
         (row >> groups.has_two_tensors) * p.weight.row_stride +
         (row & groups.has_two_tensors ? groups.up_offset : 0);
}

// The GEMM's blocks are persistent, and take jobs round robin. If it is grouped, a group takes the
// place of each tile of x, and is asked for a job ahead.
template <class Body>
__device__ __forceinline__ void for_each_job(const GemmParams& p, const GemmPlan& plan, Body body) {
  const bool is_grouped = p.groups.list != nullptr;
  const int jobs =
      plan.weight_tiles * (is_grouped ? __ldcg(p.groups.count) : plan.x_tiles * plan.splits);
  const auto group_of = [&](int index) {
    return is_grouped && index < jobs
               ? __ldcg(reinterpret_cast<const int4*>(p.groups.list) + index / plan.weight_tiles)
               : int4{};
  };
  int4 group = group_of(blockIdx.x);
  for (int index = blockIdx.x; index < jobs; index += gridDim.x) {
    GemmJob job(p, plan, index);
    if (is_grouped) job.expert = group.x, job.first_x_row = group.y, job.x_rows = group.z;
    group = group_of(index + gridDim.x);
    body(job);
  }
}

// A launch that follows a sibling starts once that one has waited for their inputs.
__device__ __forceinline__ void await_inputs(const GemmParams& p) {
  if (!p.groups.follows_sibling) cuda::pdl_wait();
}

}  // namespace opkiln::kernels::gguf
