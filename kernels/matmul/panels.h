// The form in which the tensor-core kernel reads its operands.
//
// An operand is cut into panels of 128 rows, padded with zeros, and a panel into steps along K. One
// step of one panel is contiguous, and is exactly what wgmma wants in shared memory: [plane][K /
// 8][row][K % 8]. A 16-bit operand has one plane. A float32 one has three of bfloat16, which add up
// to it exactly.
//
// Six of the nine products of planes matter to 24 bits, which caps the speed at a sixth of the
// card's bfloat16 rate. Three products of scaled float16 would halve that work, but hold 22 bits
// and only a narrow range of exponents within a row.
#pragma once

#include <cstdint>

#include "kernels/core/portability.h"
#include "kernels/matmul/matmul.h"

namespace opkiln::kernels::matmul {

inline constexpr int kPanelRows = 128;

// For a tile of a float32 result: not zero if the split may have spoiled it. A byte for each warp.
using Suspects = uint64_t;

// `matrix` runs over splits and the batch.
OPKILN_HOST_DEVICE constexpr int64_t suspects_index(const Shape& shape, int64_t matrix, int64_t row,
                                                    int64_t column) {
  return (matrix * ceil_div<int64_t>(shape.m, kPanelRows) + row / kPanelRows) *
             ceil_div<int64_t>(shape.n, kPanelRows) +
         column / kPanelRows;
}

struct Format {
  int planes;
  int tile_k;   // of one step
  int columns;  // of a block's tile, which has one panel's rows

  OPKILN_HOST_DEVICE constexpr int plane_bytes() const { return 2 * kPanelRows * tile_k; }
  OPKILN_HOST_DEVICE constexpr int step_bytes() const { return planes * plane_bytes(); }
  // With the padding to whole tiles, of `tile` rows each.
  OPKILN_HOST_DEVICE constexpr int64_t bytes(int64_t batch, int64_t rows, int64_t tile,
                                             int64_t k) const {
    return batch * (round_up(rows, tile) / kPanelRows) * ceil_div<int64_t>(k, tile_k) *
           step_bytes();
  }
};

// Both make a stage of 48 KB. float32 spends its registers on three accumulators, so its tile is
// narrower.
constexpr Format format_for(int element_bytes) {
  return element_bytes == 4 ? Format{3, 32, kPanelRows} : Format{1, 64, 2 * kPanelRows};
}

}  // namespace opkiln::kernels::matmul
