// How one_row/kernel.cuh shares out its work.
#pragma once

#include "kernels/core/divisor.h"
#include "kernels/gguf/experts.h"
#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {

enum class OneRowMode : uint8_t {
  kDense,        // a block has some rows of one part
  kGatedExpert,  // a block has some rows of one chosen expert
  kExpertSum,    // a block has the same rows of every chosen expert, which its warp groups take in
                 // turn
};

// When a block lets the next launch start.
enum class Trigger : uint8_t { kAtOnce, kAfterWait, kAfterLastCopy };

// A matrix, or one for each expert, as pairs of an upper and a lower row. Those are gate and up, or
// else neighbours. A block's first read of each 64 bytes of parameters takes up to 0.1 us, so
// fields stand in the order of their use.
struct OneRowPart {
  int first_block;
  Divisor blocks;     // for each expert
  int block_pairs;    // that a block has
  int longer_blocks;  // the first so many have one more
  int warp_groups;
  Divisor splits;       // the warps of a warp group, and the K tiles of a phase
  int stages;           // of each warp group
  int tiles;            // of a block, with any empty ones that make the warp groups' turns equal
  int tile_step;        // between the turns of a warp group
  int codebook_offset;  // or 0
  int stage_offset;     // of the first warp group's first
  int stage_bytes;
  int type;
  bool uses_tma;
  bool joins_pairs;  // whether one copy takes both rows

  int pitch;         // between the pairs of a stage
  int lower_offset;  // from an upper row there
  Divisor phases;    // of a row
  int k_tile_bytes;
  int row_bytes;
  int pair_stride;
  const uint8_t* rows[2];  // of the first pair
  int64_t expert_stride;   // a multiple of 16

  int pairs;
  int pair_step;  // in bias and scale
  void* out;
  const void* bias[2];
  const float* scale[2];

  // Where a row is not whole K tiles, the last one moves back to end with the row.
  OPKILN_HOST_DEVICE int bytes_before(int k_tile) const {
    return min(k_tile * k_tile_bytes, row_bytes - k_tile_bytes);
  }
};

// All that the kernel needs. Shared memory holds the barriers, the sums, any codebooks, the stages,
// and each warp's table of phases.
struct OneRowPlan {
  static constexpr int kMaxWarps = 12;  // that multiply
  static constexpr int kProducers = 2;  // warps; one starts a TMA copy every 40 ns
  static constexpr int kSmWarps = 32;   // for which an SM has registers
  static constexpr int kMaxExperts = 16;
  static constexpr int kMaxStages = 32;  // of all warp groups
  static constexpr int kMaxTiles = 16;
  static constexpr int kMaxPhases = 32;  // of a warp
  static constexpr int kTilePairs = 8;
  static constexpr int kBarrierBytes = 16 * kMaxStages + 8 * kMaxTiles;
  // Two sums for each of 16 warps. The padding avoids bank conflicts.
  static constexpr int kPairSumBytes = 8 * 16 + 16;
  static constexpr int kTileSumBytes = kTilePairs * kPairSumBytes;
  static constexpr int kPhaseBytes = 16;

  OneRowMode mode;
  Trigger trigger;
  bool is_gated;
  bool reads_weights_early;  // before pdl_wait()
  bool warms_up;             // if not: with a prefetch, or with a choice of experts
  bool has_float32_norm;
  int part_count;
  int ends[MultiGemvParams::kMaxParts - 1];  // of each part's blocks
  int warps;
  int table_offset;
  int warp_phases;  // the most that a warp has
  int columns;
  int k_tiles;
  const void* x;
  const void* norm_weight;
  TokenChoice choice;
  int experts;
  int last_scale;  // of the routed experts
  float epsilon;
  const void* residual;
  math::Gate<float> gate;
  OneRowPart parts[MultiGemvParams::kMaxParts];  // of experts, the routed ones and the shared one

  int blocks;  // 0 if the kernel cannot take the product, or is not the quickest for it
  int shared_bytes;

  int threads() const { return 32 * (warps + kProducers + 1); }
};

OneRowPlan plan_one_row(std::span<const GemmParams> products, const Gpu& gpu);
OneRowPlan plan_one_row(const ExpertParams& params, const Gpu& gpu);

}  // namespace opkiln::kernels::gguf
