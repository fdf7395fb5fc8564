// Which CUDA kernels an attention call launches, with what tiles and scratch memory. It follows
// from shapes alone: the kernels share the work out by the lengths, which only they read.
#pragma once

#include <cstdint>

#include "kernels/attention/sequence.h"
#include "kernels/core/gpu.h"

namespace opkiln::kernels::attention {

// A block holds `rows` queries in shared memory, and a pipeline of tiles of K and V in turn.
struct Tiling {
  int row_bytes;
  int warps;  // that multiply
  int rows;
  int keys;
  int entries;  // of the pipeline
  int query_buffers = 1;
  bool warps_share_rows = false;  // and divide a tile's keys; otherwise it is the other way round
  int column_warps = 1;           // that have the same rows and keys, and divide the columns of V
  bool keeps_float8 = false;      // whether K and V stay bytes in their tiles

  OPKILN_HOST_DEVICE constexpr int query_bytes() const { return rows * row_bytes; }
  OPKILN_HOST_DEVICE constexpr int entry_bytes() const { return keys * row_bytes >> keeps_float8; }
  // The rest is for barriers and notes.
  OPKILN_HOST_DEVICE constexpr int tile_bytes() const {
    return query_buffers * query_bytes() + entries * entry_bytes();
  }
  OPKILN_HOST_DEVICE constexpr int shared_bytes() const { return tile_bytes() + 512; }
};

// In these three, `dim` is 64, 128, 256 or 512. Other head sizes are padded with zeros. For decode,
// pipelines of 3 to 7 entries are within 1% of each other.
constexpr Tiling decode_tiling(int element_bytes, int dim, bool is_float8 = false) {
  const int row_bytes = element_bytes * dim;
  const int keys = 16384 / row_bytes;
  Tiling tiling{.row_bytes = row_bytes,
                .warps = dim == 512 ? keys / 4 : min(4, keys / 16),
                .rows = 16,
                .keys = keys,
                .entries = 4,
                .warps_share_rows = true,
                .column_warps = dim == 512 ? keys / 4 : 1};
  if (is_float8 && element_bytes == 2 && (dim == 128 || dim == 256)) {
    // A warp takes twice the keys at once, where its registers allow.
    tiling.keeps_float8 = true;
    (dim == 128 ? tiling.keys : tiling.entries) *= 2;
  }
  return tiling;
}

// A warp takes 32 rows where its registers allow, which halves the reads of shared memory. Two
// blocks of that kind fit an SM of any card.
constexpr Tiling prefill_tiling(int element_bytes, int dim) {
  const int row_bytes = element_bytes * dim;
  if (element_bytes == 2 && dim <= 128) {
    return {
        .row_bytes = row_bytes, .warps = 4, .rows = 128, .keys = 8192 / row_bytes, .entries = 2};
  }
  if (dim == 512) {
    const int warps = 8 / element_bytes;  // A warp copies at least four keys.
    return {.row_bytes = row_bytes,
            .warps = warps,
            .rows = 8 * warps,
            .keys = 4 * warps,
            .entries = 4,
            .column_warps = 2};
  }
  const int warps = element_bytes == 2 ? 8 : 4;
  return {.row_bytes = row_bytes,
          .warps = warps,
          .rows = 16 * warps,
          .keys = 16384 / row_bytes,
          .entries = dim == 256 ? 2 : 3};
}

constexpr Tiling wgmma_tiling(int dim) {
  return {.row_bytes = 2 * dim,
          .warps = 8,
          .rows = dim == 512 ? 64 : 128,
          .keys = min(128, 16384 / dim),
          .entries = dim == 64 ? 8 : 5,
          .query_buffers = dim >= 256 ? 1 : 2,
          .column_warps = dim == 512 ? 2 : 1};
}

// Rows whose keys were divided. The block that has the first part notes this, and stores that part
// in the slot `opening_slots` past its own. Each other part is in its block's own slot.
struct alignas(16) Merge {
  Rows rows;
  int parts;  // 0 if the block has no such rows
  int step;   // from one part's block to the next one's
};

// The launch of the decode or the prefill kernel.
struct Pass {
  int blocks;        // 0 if there is none
  int shared_bytes;  // at least what the tiling needs
  bool may_split;
  Divisor slot_rows;
  int opening_slots;  // 0 if a block has at most one part; otherwise as many as blocks
  Merge* merges;      // one for each block
  float* lse;         // [blocks + opening_slots, slot_rows]
  float* out;         // [blocks + opening_slots, slot_rows, dim]
};

// The launch of decode/one_query/.
struct OneQuery {
  static constexpr int kWarps = 8;
  static constexpr int kTileKeys = 16;  // for each warp in a round
  static constexpr int kMaxDim = 256;

  // Of a block. They must leave room in shared memory for a GEMV's block.
  OPKILN_HOST_DEVICE static constexpr int round_tiles(int dim) { return dim > 128 ? 5 : kWarps; }

  int blocks;          // 0 if it does not serve
  int splits_log2;     // of the keys
  Divisor head_tiles;  // of eight heads, for each sequence
  bool is_clustered;   // whether the splits are a cluster; otherwise they leave parts here
  bool reads_keys_once;
  int min_shared_bytes;
  float* lse;  // [batch, heads, splits]
  float* out;  // [batch, heads, splits, dim]

  OPKILN_HOST_DEVICE bool leaves_parts() const { return splits_log2 > 0 && !is_clustered; }
};

struct Plan {
  int padded_dim;
  int kv_splits;
  int short_queries;  // a sequence with no more goes to the decode kernel
  // Decode blocks that take the same keys: one for each tile of a token's rows.
  Divisor blocks_per_split;
  bool is_aligned;  // a head in the caches is whole aligned pieces of 16 bytes
  // By decode/split_kv.cu. L2 then evicts them first, and keeps the other kernels' instructions.
  bool reads_keys_once;
  bool uses_wgmma;
  bool pdl;
  int cluster_size;  // of decode/cluster.cu, if that runs in place of the other kernels; or 0
  Pass decode;
  Pass prefill;
  int* tasks_claimed;     // by the prefill kernel's blocks, after their first
  uint8_t* has_bad_page;  // for each sequence that goes to the prefill kernel
  int64_t workspace_bytes;
  OneQuery one_query;  // which runs in place of all the others
};

// The pointers lie in `p.workspace`.
Plan plan_for(const Params& p, const Gpu& gpu);

}  // namespace opkiln::kernels::attention
