// When the backward pass reads a weight packed, and how that kernel shares out its work.
#pragma once

#include "kernels/gguf/plan/plan.h"
#include "kernels/gguf/transposed.h"

namespace opkiln::kernels::gguf {

// For transposed/block.cuh.
struct TransposedPlan {
  static constexpr int kStepRows = 64;  // of the weight
  static constexpr int x_rows(bool has_wgmma) { return has_wgmma ? 128 : 96; }

  int column_tiles;
  int x_tiles;  // or the most groups that there can be
  int splits;   // of K, which runs down the weight's rows
  int steps_per_split;
  int k_tile_bytes;
  int row_bytes;
  int pitch;  // 0 for an unquantized format, which is read where it is
};

bool can_transpose(int type, int64_t rows, int64_t columns);
// Whether it is quicker than to dequantize for cuBLAS. It needs `weight`, `dtype` and `rows` alone.
bool suits_transposed(const GemmParams& params, const Gpu& gpu);

TransposedPlan plan_transposed(const TransposedParams& params, const Gpu& gpu);

}  // namespace opkiln::kernels::gguf
