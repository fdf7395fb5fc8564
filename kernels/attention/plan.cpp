#include "kernels/attention/plan.h"

#include <algorithm>
#include <bit>

namespace opkiln::kernels::attention {
namespace {

constexpr int kReservedBytes = 1024;            // of shared memory, by the driver for each block
constexpr int kMaxClusterSize = 8;              // 16 blocks take 3 us longer to start and to meet
constexpr int kOneBesideGemvBytes = 60 * 1024;  // of shared memory; no second such block fits

// With two blocks on an SM, one works while the other starts a task.
int blocks_per_sm(const Tiling& tiling, const Gpu& gpu) {
  return 2 * tiling.shared_bytes() + kReservedBytes <= gpu.shared_bytes ? 2 : 1;
}

// Enough to keep one more block off an SM. Blocks that start early would otherwise crowd onto the
// SMs that came free first, which costs a tenth of the speed.
int crowding_bytes(int blocks, const Gpu& gpu) {
  return gpu.shared_bytes / (blocks + 1) + kReservedBytes;
}

// The most tiles of keys that `queries` neighbouring queries can need.
int64_t max_key_tiles(const Params& p, const Tiling& tiling, int queries) {
  return ceil_div<int64_t>(
      std::min<int64_t>(p.capacity, int64_t{p.window} + p.lookahead + queries - 1), tiling.keys);
}

void plan_decode(Plan& plan, const Params& p, const Gpu& gpu) {
  const Tiling tiling = decode_tiling(size_of(p.dtype), plan.padded_dim, p.k.is_float8);
  const int queries = std::min(p.queries, plan.short_queries);
  const int64_t tiles = max_key_tiles(p, tiling, queries);
  plan.blocks_per_split = p.kv_heads * ceil_div<int>(p.group, tiling.rows);
  plan.reads_keys_once = p.group <= tiling.rows;
  // Fewer blocks leave fewer parts to merge, and with few sequences they seldom start a task. One
  // on an SM is then up to 2 us quicker; for many sequences, two are 10% quicker. With float8, one
  // is too slow to widen the values.
  const bool one_is_enough = size_of(p.dtype) == 2 && tiling.warps == 4 && !p.k.is_float8 &&
                             int64_t{p.batch} * plan.blocks_per_split <= gpu.sms;
  const int blocks = one_is_enough ? 1 : blocks_per_sm(tiling, gpu);
  plan.kv_splits =
      std::clamp<int64_t>(blocks * gpu.sms / plan.blocks_per_split, 1, p.batch * (tiles + 1));
  plan.decode = {.blocks = plan.kv_splits * plan.blocks_per_split,
                 .shared_bytes = std::max(tiling.shared_bytes(), crowding_bytes(blocks, gpu)),
                 .may_split = !p.batch_invariant && tiles > 1 && plan.kv_splits > 1,
                 .slot_rows = std::min(tiling.rows, queries * p.group),
                 .opening_slots = plan.kv_splits * plan.blocks_per_split};
}

// For calls so brief that starting and merging would take most of their time. Each sequence has the
// same blocks whatever its length, so even the longest that the table allows must be brief.
void plan_clusters(Plan& plan, const Params& p, const Gpu& gpu) {
  const Tiling tiling = decode_tiling(size_of(p.dtype), plan.padded_dim, p.k.is_float8);
  const int64_t tiles = max_key_tiles(p, tiling, p.queries);
  const int64_t clusters = int64_t{p.batch} * plan.blocks_per_split;
  if (clusters > gpu.sms) return;
  // A cluster lies within one group of SMs, so large ones cannot fill the card.
  const int64_t most = max(gpu.sms * 3 / 4 / clusters, min<int64_t>(gpu.sms / clusters, 2));
  const int size =
      std::clamp<int64_t>(min(most, tiles), 1, min(kMaxClusterSize, gpu.max_cluster_size));
  // Few blocks cannot keep memory busy, so they may have less to do.
  const int max_tiles = 2 * clusters * size >= gpu.sms ? 16 : 8;
  if (tiles > int64_t{max_tiles} * size) return;
  plan.cluster_size = size;
  plan.decode.blocks = clusters * size;
  plan.decode.may_split = false;
  plan.decode.shared_bytes = std::max(tiling.shared_bytes(), crowding_bytes(1, gpu));
}

// As for plan_clusters, even the longest sequence that the table allows must be brief.
OneQuery plan_one_query(const Plan& plan, const Params& p, const Gpu& gpu) {
  const bool is_plain = size_of(p.dtype) == 2 && !p.k.is_float8 && plan.is_aligned &&
                        p.dim == plan.padded_dim && p.dim <= OneQuery::kMaxDim && p.softcap == 0 &&
                        p.page_size % OneQuery::kTileKeys == 0 && !p.batch_invariant;
  if (!is_plain || p.is_ragged() || p.queries != 1 || p.capacity == 0) return {};
  const int head_tiles = p.kv_heads * ceil_div<int>(p.group, 8);
  const int64_t tasks = int64_t{p.batch} * head_tiles;
  const int rounds =
      ceil_div(min(p.capacity, p.window), OneQuery::round_tiles(p.dim) * OneQuery::kTileKeys);
  const int max_splits =
      gpu.has_clusters() ? min(kMaxClusterSize, gpu.max_cluster_size) : kMaxClusterSize;
  int splits = 1;
  while (2 * splits <= max_splits && 2 * splits * tasks <= gpu.sms && splits < rounds) splits *= 2;
  const int64_t blocks = tasks * splits;
  // The briefest calls start beside a GEMV's block. In longer ones, two blocks on an SM would cost
  // more than that gains, so the card must hold all clusters with one on each.
  const bool shares_sms = rounds <= (4 * blocks <= 3 * gpu.sms ? 2 : 1) * splits;
  const bool fits = splits == 1 || !gpu.has_clusters() || tasks <= gpu.resident_clusters[splits];
  const bool is_brief = rounds <= (2 * blocks >= gpu.sms ? 8 : 4) * splits;
  if (tasks > gpu.sms || !(shares_sms || (fits && is_brief))) return {};
  return {.blocks = static_cast<int>(blocks),
          .splits_log2 = std::countr_zero<unsigned>(splits),
          .head_tiles = head_tiles,
          .is_clustered = gpu.has_clusters(),
          .reads_keys_once = p.group <= 8,
          .min_shared_bytes = shares_sms ? kOneBesideGemvBytes : crowding_bytes(1, gpu)};
}

void plan_prefill(Plan& plan, const Params& p, const Gpu& gpu) {
  const Tiling tiling = plan.uses_wgmma ? wgmma_tiling(plan.padded_dim)
                                        : prefill_tiling(size_of(p.dtype), plan.padded_dim);
  // Eight warps take over half of the registers.
  const int blocks = (tiling.warps == 8 ? 1 : blocks_per_sm(tiling, gpu)) * gpu.sms;
  const int64_t row_tiles =
      p.is_ragged() ? 1 : int64_t{p.batch} * ceil_div(p.queries * p.group, tiling.rows);
  const bool may_idle = 2 * row_tiles * p.kv_heads <= blocks;
  plan.prefill = {
      .blocks = blocks,
      .shared_bytes = tiling.shared_bytes(),
      .may_split = !p.batch_invariant && may_idle && max_key_tiles(p, tiling, p.queries) > 1,
      .slot_rows = std::min(tiling.rows, p.queries * p.group)};
}

void lay_out_workspace(Plan& plan, const Params& p) {
  const auto take = [&]<class T>(T*& pointer, int64_t count) {
    if (p.workspace != nullptr) {
      pointer = reinterpret_cast<T*>(static_cast<char*>(p.workspace) + plan.workspace_bytes);
    }
    plan.workspace_bytes += round_up<int64_t>(count * sizeof(T), 128);
  };
  if (OneQuery& own = plan.one_query; own.leaves_parts()) {
    const int64_t parts = int64_t{p.batch} * p.heads() << own.splits_log2;
    take(own.lse, parts);
    take(own.out, parts * p.dim);
  }
  for (Pass* pass : {&plan.decode, &plan.prefill}) {
    if (!pass->may_split) continue;
    const int64_t rows = int64_t{pass->blocks + pass->opening_slots} * pass->slot_rows;
    take(pass->merges, pass->blocks);
    take(pass->lse, rows);
    take(pass->out, rows * p.dim);
  }
  if (plan.prefill.blocks == 0) return;
  take(plan.tasks_claimed, 1);
  take(plan.has_bad_page, p.batch);
}

}  // namespace

Plan plan_for(const Params& p, const Gpu& gpu) {
  Plan plan{};
  plan.padded_dim = static_cast<int>(std::bit_ceil<unsigned>(max(p.dim, 64)));
  plan.short_queries = std::max(1, decode_tiling(2, 64).rows / p.group);
  plan.is_aligned = p.k.is_aligned() && p.v.is_aligned() && (!p.k.is_float8 || p.dim % 16 == 0);
  plan.uses_wgmma = gpu.wgmma && plan.is_aligned && size_of(p.dtype) == 2;
  plan.pdl = gpu.pdl;
  if (p.batch == 0 || p.queries == 0) return plan;
  plan.one_query = plan_one_query(plan, p, gpu);
  if (plan.one_query.blocks == 0) {
    if (p.is_ragged() || p.queries <= plan.short_queries) plan_decode(plan, p, gpu);
    if (gpu.has_clusters() && !p.is_ragged() && plan.decode.may_split) plan_clusters(plan, p, gpu);
    if (p.queries > plan.short_queries) plan_prefill(plan, p, gpu);
  }
  lay_out_workspace(plan, p);
  return plan;
}

}  // namespace opkiln::kernels::attention
