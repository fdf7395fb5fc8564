// Which kernel computes a product, with what tiles and how much workspace.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/core/gpu.h"
#include "kernels/matmul/matmul.h"
#include "kernels/matmul/panels.h"

namespace opkiln::kernels::matmul {

// Panels of a larger product are made and used in parts. A lower limit means more, shorter
// launches.
inline constexpr int64_t kMaxPanelBytes = int64_t{512} << 20;
inline constexpr int64_t kMaxPartialSumBytes = int64_t{64} << 20;

// Whether neighbouring threads should read along K, rather than across rows.
inline bool runs_along_k(const Operand& operand, int64_t rows) {
  return rows == 1 || operand.k_stride == 1 ||
         (operand.row_stride != 1 && operand.k_stride < operand.row_stride);
}

// A block of the tiled kernel.
struct Tile {
  int rows;
  int columns;
  int tile_k;
  int thread_rows;
  int thread_columns;
  int blocks_per_sm;
  // For estimates: what one step costs an SM, and a tile's start and end in steps.
  double step_microseconds;
  double fixed_steps;

  constexpr int threads() const { return rows / thread_rows * (columns / thread_columns); }
  constexpr int64_t count_in(const Shape& shape) const {
    return shape.batch * ceil_div<int64_t>(shape.m, rows) * ceil_div<int64_t>(shape.n, columns);
  }
};

inline constexpr std::array<Tile, 6> kTiles{{
    {128, 128, 8, 8, 8, 2, 0.85, 2.1},
    {64, 64, 16, 8, 4, 4, 0.465, 1.0},
    {32, 128, 16, 8, 4, 3, 0.53, 1.0},
    {16, 128, 32, 4, 4, 3, 0.80, 0.2},
    {32, 32, 32, 4, 4, 7, 0.35, 0.4},
    {16, 32, 16, 4, 4, 16, 0.104, 0.8},
}};

struct TiledPlan {
  int tile = 0;         // in kTiles
  bool swaps = false;   // computes the transpose, so that a flat tile serves a thin result
  int64_t split_k = 0;  // each block sums this much of K; a multiple of the tile's

  int64_t splits(const Shape& shape) const { return ceil_div(shape.k, split_k); }
};

struct PanelPlan {
  Shape part;  // the largest; panels hold one part at a time
  int64_t splits = 1;
};

enum class Route : uint8_t { kPlain, kTiled, kPanels };

struct Plan {
  Route route = Route::kPlain;
  TiledPlan tiled;
  PanelPlan panels;

  // The workspace has these, in this order.
  int64_t a_panel_bytes = 0;
  int64_t b_panel_bytes = 0;
  int64_t partial_sum_bytes = 0;
  int64_t suspect_bytes = 0;

  int64_t workspace_bytes() const {
    return a_panel_bytes + b_panel_bytes + partial_sum_bytes + suspect_bytes;
  }
};

Plan plan_for(const Params& params, const Gpu& gpu);

// Whether a 16-bit product is quicker on panels than in cuBLAS.
bool beats_cublas(const Params& params, const Gpu& gpu);

}  // namespace opkiln::kernels::matmul
