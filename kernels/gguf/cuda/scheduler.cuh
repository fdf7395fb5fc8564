// The tile schedulers: which rows of the weight, which rows of x and which part of K a block takes.
// The main loops know their place in the problem from these jobs alone.
#pragma once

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
  int split;
  int first_column;
  int end_column;  // a whole number of K tiles on

  // Weight tiles change fastest: they are the smaller thing to read again.
  __device__ GemmJob(const GemmParams& p, const GemmPlan& plan, int index)
      : first_row(int64_t{index % plan.weight_tiles} * GemmPlan::kWeightRows),
        first_x_row(int64_t{index / plan.weight_tiles / plan.splits} * plan.x_rows),
        split(index / plan.weight_tiles % plan.splits),
        first_column(split * plan.k_tiles_per_split * kTileK),
        end_column(min(first_column + plan.k_tiles_per_split * kTileK,
                       round_up<int>(p.weight.columns, kTileK))) {}
};

// The GEMM's blocks are persistent, and take jobs round robin.
template <class Body>
__device__ __forceinline__ void for_each_job(const GemmParams& p, const GemmPlan& plan, Body body) {
  for (int index = blockIdx.x; index < plan.weight_tiles * plan.x_tiles * plan.splits;
       index += gridDim.x) {
    body(GemmJob(p, plan, index));
  }
}

}  // namespace opkiln::kernels::gguf
