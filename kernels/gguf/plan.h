// Which CUDA kernel multiplies by a packed weight, and how its work is shared out.
#pragma once

#include <cstdint>

#include "kernels/core/gpu.h"
#include "kernels/gguf/gguf.h"

namespace opkiln::kernels::gguf {

// Both kernels walk a row in spans of this many values: one K-quant block, or eight small ones.
inline constexpr int kSpan = 256;

// The distance in shared memory between rows that hold `bytes` each. A row keeps its offset from a
// multiple of 16, and an odd number of 16-byte pieces spreads eight rows over all banks.
OPKILN_SHARED constexpr int pitch_for(int bytes, int alignment) {
  return (ceil_div(bytes + 16 - alignment, 16) | 1) * 16;
}

// For few_rows.cuh.
struct FewRowsPlan {
  static constexpr int kTileRows = 16;       // of the weight
  static constexpr int kPieceCopiers = 128;  // threads, where there are no bulk copies
  static constexpr int kMostStages = 12;
  static constexpr int kBarrierBytes = 16 * kMostStages;

  // The more of x a warp holds in registers, the fewer fit.
  static constexpr int most_warps(int element_bytes, int octets) {
    return element_bytes * octets == 2 ? 16 : 8;
  }

  int octets;  // of rows of x, in one pass
  int passes;
  int spans;  // in a phase, one for each warp of a team
  int teams;
  int blocks;         // in each pass
  int tiles;          // that a block has
  int longer_blocks;  // the first so many have one more
  int stages;
  int steps_in_flight;
  int steps_prefetched;  // to L2, while the previous kernel ends
  int pitch;
  int x_pitch;
  int x_rows_per_step;
  int summing_lanes;  // eight for every two rows of x
  int shared_bytes;
  bool copies_in_bulk;

  OPKILN_SHARED int warps() const { return spans * teams; }
};

// For tiles.cuh.
struct TilePlan {
  static constexpr int kWeightRows = 128;

  int x_rows;
  int weight_tiles;
  int x_tiles;
  int splits;  // of the depth
  int spans_per_split;
  int blocks;
};

enum class Route : uint8_t { kFewRows, kTiles, kDense };

Route route_for(const Product& product, const Gpu& gpu);
FewRowsPlan plan_few_rows(const Product& product, const Gpu& gpu);
TilePlan plan_tiles(const Product& product, const Gpu& gpu);

// The float32 sums of each split, with rows padded to whole tiles.
inline int64_t partial_sum_bytes(const Product& product, const TilePlan& plan) {
  return plan.splits == 1
             ? 0
             : plan.splits * product.rows * plan.weight_tiles * TilePlan::kWeightRows * 4;
}

}  // namespace opkiln::kernels::gguf
