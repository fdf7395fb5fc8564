// Which kernel multiplies by experts, and how it shares out its work.
#pragma once

#include "kernels/core/divisor.h"
#include "kernels/gguf/experts.h"
#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {

// The products of one call take the same route, since they share their groups. It follows from
// their weights, sizes, dtype and `choice.top_k`, which is 0 unless kOneToken may serve.
ExpertRoute expert_route(std::span<const ExpertParams> products, const Gpu& gpu);
moe::GroupSizes group_sizes(ExpertRoute route, int pairs, int experts, const Gpu& gpu);

// How one format's rows lie in a stage of experts/pipeline.cuh.
struct StageLayout {
  int k_tile_bytes;
  int row_bytes;
  int run_rows;  // as many as warp groups, or 1 if rows are not neighbours in memory
  int runs;
  int pitch;
  int codebook_offset;  // or 0
};

// For experts/gemv.cuh. Shared memory holds the barriers, the codebooks, the stages and the
// results.
struct GroupedGemvPlan {
  static constexpr int kMaxStages = 4;
  static constexpr int kBarrierBytes = 16 * kMaxStages;
  static constexpr int kBuffers = 2;
  static constexpr int kOtherWarps = 4;  // the producers, and those of the epilogue

  // For the larger size of group. Sixteen rows of x take more registers.
  OPKILN_HOST_DEVICE static constexpr int max_consumers(int rows) { return rows > 8 ? 12 : 16; }
  static constexpr int narrow_rows(int rows) { return rows > 8 ? 8 : 2; }

  int k_tiles;        // of a row
  int phase_k_tiles;  // of those, in a stage
  int producers;      // warps
  Divisor warp_groups;
  Divisor splits;  // the warps of a group
  int row_steps;   // of a matrix
  // For row_of.
  int step_shift;
  int step_rows;
  int quad_rows;
  int half_rows;
  int blocks;
  int stages;
  int stage_bytes;
  StageLayout layouts[2];  // of the routed experts, and of the shared one
  bool uses_tma;
  int stages_offset;
  int results_offset;
  int buffer_cells;  // of four results
  int shared_bytes;

  OPKILN_HOST_DEVICE int consumers() const { return warp_groups * splits; }
  OPKILN_HOST_DEVICE int storing_threads() const { return 32 * (kOtherWarps - producers); }
  // Row g of the first warp group's tile in a step. Each further group has the next row.
  OPKILN_HOST_DEVICE int row_of(int step, int g, bool is_lower) const {
    return (step >> step_shift) * step_rows + (step & ((1 << step_shift) - 1)) + g * quad_rows +
           (is_lower ? half_rows : 0);
  }
};

// For experts/plain.cu.
inline constexpr int kPlainGroupRows = 16;

GroupedGemvPlan plan_grouped_gemv(const ExpertParams& params, const Gpu& gpu);

// The most groups of `rows` that there can be.
inline int max_groups(int pairs, int experts, int rows) {
  return min<int64_t>(pairs, int64_t{experts} + pairs / rows);
}

}  // namespace opkiln::kernels::gguf
