// How the GEMV and the GEMM share out their work.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/core/divisor.h"
#include "kernels/core/gpu.h"
#include "kernels/gguf/gguf.h"

namespace opkiln::kernels::gguf {

// Both kernels walk a row in K tiles of this many values: one K-quant block, or eight small ones.
inline constexpr int kTileK = 256;

// The distance in shared memory between rows that hold `bytes` each. A row keeps its offset from a
// multiple of 16, and an odd number of 16-byte pieces spreads eight rows over all banks.
OPKILN_HOST_DEVICE constexpr int pitch_for(int bytes, int alignment) {
  return (ceil_div(bytes + 16 - alignment, 16) | 1) * 16;
}

// For gemv/mainloop.cuh.
struct GemvPlan {
  static constexpr int kTileRows = 16;         // of the weight
  static constexpr int kCpAsyncThreads = 128;  // threads, where there are no TMA copies
  static constexpr int kMaxStages = 12;
  // Shared memory holds these two, any codebook, the stages and the accumulators.
  static constexpr int kBarrierBytes = 16 * kMaxStages;
  static constexpr int kSquaresBytes = 1024;
  static constexpr int kFixedBytes = kBarrierBytes + kSquaresBytes;

  // The more of x a warp holds in registers, the fewer fit. TMA copies take one warp in place of
  // four, which is worth having where there are few.
  static constexpr int max_threads(int element_bytes, int n8_tiles) {
    return element_bytes * n8_tiles == 2 ? 640 : 384;
  }
  static constexpr int max_warps(int element_bytes, int n8_tiles, bool uses_tma) {
    return element_bytes * n8_tiles == 2 ? 16 : uses_tma ? 11 : 8;
  }

  int n8_tiles;  // of rows of x, in one pass
  Divisor passes;
  int splits;  // of K: 1, or 2 for the blocks of a cluster
  int split_columns;
  int k_tiles;  // in a phase, one for each warp of a warp group
  int warp_groups;
  int terms;   // accumulators for each result: one for each K tile of a phase, or for each warp
  int blocks;  // in each pass and split
  int tiles;   // that a block has
  int longer_blocks;  // the first so many have one more
  int stages;
  int steps_in_flight;
  // While the previous kernel ends, the first steps are read, or else prefetched to L2.
  int first_steps;
  bool reads_early;
  int pitch;
  int x_pitch;
  int x_rows_per_step;
  int x_pairs;        // of rows of x, in one pass
  int x_pairs_log2;   // rounded up
  int tiles_at_once;  // whose results a block stores
  int shared_bytes;
  bool uses_tma;

  OPKILN_HOST_DEVICE int warps() const { return k_tiles * warp_groups; }
  OPKILN_HOST_DEVICE int threads() const {
    return 32 * warps() + (uses_tma ? 32 : kCpAsyncThreads);
  }
};

// The least share of `count` that needs no more rounds than `most` would.
inline int even_share(int count, int most) { return ceil_div(count, ceil_div(count, most)); }

// Of an SM's shared memory, for each of two blocks. The driver keeps 1 KB for each.
inline int half_of_shared_bytes(const Gpu& gpu) { return (gpu.shared_bytes - 1024) / 2; }

// So much keeps a second block of a launch off an SM. Those that PDL starts early would otherwise
// crowd onto the SMs that come free first.
inline int over_half_of_shared_bytes(const Gpu& gpu) { return half_of_shared_bytes(gpu) + 128; }

inline int64_t tiles_of(const Weight& weight) {
  return ceil_div<int64_t>(weight.rows, GemvPlan::kTileRows);
}
inline int k_tiles_of(const Weight& weight) { return ceil_div<int>(weight.columns, kTileK); }
inline int k_tile_bytes_of(const Layout& layout) {
  return kTileK / layout.block_values * layout.block_bytes;
}

// Whether several stages of the GEMV fit if each has a K tile for each of 16 warps.
inline bool holds_wide_phases(const Gpu& gpu) { return gpu.shared_bytes >= 192 * 1024; }

using MultiGemvPlan = std::array<GemvPlan, MultiGemvParams::kMaxParts>;

// Calls `body.operator()<kXRows>()` with the rows of x that the plan's kernel takes in a pass.
template <int kElementBytes, class Body>
void dispatch_x_rows(const GemvPlan& plan, Body body) {
  if constexpr (kElementBytes == 2) {
    if (plan.x_pairs == 1) return body.template operator()<2>();
    if (plan.n8_tiles == 2) return body.template operator()<16>();
  }
  body.template operator()<8>();
}

// For gemm/mainloop.cuh.
struct GemmPlan {
  static constexpr int kWeightRows = 128;

  int x_rows;
  Divisor weight_tiles;
  int x_tiles;
  Divisor splits;  // of K
  int k_tiles_per_split;
  bool is_clustered;  // whether the splits of a tile are a cluster, and each block has one job
  int blocks;
  double microseconds;  // an estimate
};

GemvPlan plan_gemv(const GemmParams& params, const Gpu& gpu);
MultiGemvPlan plan_multi_gemv(const MultiGemvParams& params, const Gpu& gpu);
GemmPlan plan_gemm(const GemmParams& params, const Gpu& gpu);
// Where a last wave of tiles would leave most SMs idle, it is a launch of its own, which can split
// its K. This gives the weight's rows before it, or 0.
int64_t rows_before_last_wave(const GemmParams& params, const Gpu& gpu);
GemmParams rows_of(GemmParams params, int64_t first, int64_t count);

// The float32 partial sums of each split, with rows padded to whole tiles.
inline int64_t split_k_bytes(const GemmParams& params, const GemmPlan& plan) {
  return plan.splits == 1 || plan.is_clustered
             ? 0
             : plan.splits * params.rows * plan.weight_tiles * GemmPlan::kWeightRows * 4;
}

}  // namespace opkiln::kernels::gguf
