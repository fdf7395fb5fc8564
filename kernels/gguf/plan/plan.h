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

// For gemv/mainloop.cuh.
struct FewRowsPlan {
  static constexpr int kTileRows = 16;       // of the weight
  static constexpr int kPieceCopiers = 128;  // threads, where there are no bulk copies
  static constexpr int kMostStages = 12;
  // Shared memory holds these two, the ring and the sums.
  static constexpr int kBarrierBytes = 16 * kMostStages;
  static constexpr int kSquaresBytes = 1024;
  static constexpr int kFixedBytes = kBarrierBytes + kSquaresBytes;

  // The more of x a warp holds in registers, the fewer fit. Bulk copies take one warp in place of
  // four, which is worth having where there are few.
  static constexpr int most_threads(int element_bytes, int octets) {
    return element_bytes * octets == 2 ? 640 : 384;
  }
  static constexpr int most_warps(int element_bytes, int octets, bool copies_in_bulk) {
    return element_bytes * octets == 2 ? 16 : copies_in_bulk ? 11 : 8;
  }

  int octets;  // of rows of x, in one pass
  int passes;
  int splits;  // of the depth: 1, or 2 for the blocks of a cluster
  int split_columns;
  int spans;  // in a phase, one for each warp of a team
  int teams;
  int blocks;         // in each pass and split
  int tiles;          // that a block has
  int longer_blocks;  // the first so many have one more
  int stages;
  int steps_in_flight;
  int steps_prefetched;  // to L2, while the previous kernel ends
  int pitch;
  int x_pitch;
  int x_rows_per_step;
  int pairs;          // of rows of x, in one pass
  int pairs_log2;     // rounded up
  int tiles_at_once;  // whose results a block stores
  int shared_bytes;
  bool copies_in_bulk;

  OPKILN_SHARED int warps() const { return spans * teams; }
  OPKILN_SHARED int threads() const { return 32 * warps() + (copies_in_bulk ? 32 : kPieceCopiers); }
};

inline int64_t tiles_of(const Weight& weight) {
  return ceil_div<int64_t>(weight.rows, FewRowsPlan::kTileRows);
}
inline int spans_of(const Weight& weight) { return ceil_div<int>(weight.columns, kSpan); }
inline int span_bytes_of(const Layout& layout) {
  return kSpan / layout.block_values * layout.block_bytes;
}

struct PairPlan {
  FewRowsPlan first;
  FewRowsPlan second;
};

// For gemm/mainloop.cuh.
struct TilePlan {
  static constexpr int kWeightRows = 128;

  int x_rows;
  int weight_tiles;
  int x_tiles;
  int splits;  // of the depth
  int spans_per_split;
  int blocks;
  double microseconds;  // an estimate
};

enum class Route : uint8_t { kFewRows, kTiles, kDense };

Route route_for(const Product& product, const Gpu& gpu);
FewRowsPlan plan_few_rows(const Product& product, const Gpu& gpu);
PairPlan plan_pair(const ProductPair& pair, const Gpu& gpu);
TilePlan plan_tiles(const Product& product, const Gpu& gpu);
// Where a last wave of tiles would leave most SMs idle, it is a product of its own, which can split
// its depth. This gives the weight's rows before it, or 0.
int64_t rows_before_last_wave(const Product& product, const Gpu& gpu);
Product rows_of(Product product, int64_t first, int64_t count);

// The float32 sums of each split, with rows padded to whole tiles.
inline int64_t partial_sum_bytes(const Product& product, const TilePlan& plan) {
  return plan.splits == 1
             ? 0
             : plan.splits * product.rows * plan.weight_tiles * TilePlan::kWeightRows * 4;
}

}  // namespace opkiln::kernels::gguf
