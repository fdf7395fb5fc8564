// How gemv/mainloop.cuh shares out its work.

#include <algorithm>
#include <bit>

#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {
namespace {

// Fewer leave memory idle. With more, some SMs starve the others, and the last one ends later.
// Prefetching to L2 beyond the first two to four steps is slower too.
constexpr int kBytesInFlight = 56 * 1024;
constexpr int kBytesInFlightForTwoN8Tiles = 48 * 1024;  // where phases may be wide
// A TMA copy takes about 40 ns to start, however short it is, and longer if it must be widened.
// That sets the pace of a block with one tile, or with very many.
constexpr int kMinTmaBytes = 768;
constexpr int kMinWidenedTmaBytes = 960;
// Of a row in one stage. Unquantized formats would otherwise leave room for a single stage.
constexpr int kMaxRowBytes = 2304;
constexpr int kMaxWholeRowBytes = 3328;  // where that saves a second phase
constexpr int kAccumulatorBytes = 128;   // of one warp, tile and pair of rows of x

// TMA copies widen each row to multiples of 16 bytes, and cannot fill up a K tile with zeros.
bool allows_tma(const Weight& weight, const Layout& layout) {
  const int64_t bytes = (weight.rows - 1) * weight.row_stride +
                        weight.columns / layout.block_values * layout.block_bytes;
  return weight.columns % kTileK == 0 &&
         (reinterpret_cast<uintptr_t>(weight.data) + bytes) % 16 == 0;
}

// Splitting K halves what a block reads of x. Sharing x by multicast instead gains nothing, and
// clusters of four lose. With many tiles x counts for little, and twice the accumulators would
// crowd the pipeline.
int splits_for(int64_t tiles, int k_tiles, int passes, const Gpu& gpu) {
  const int64_t share = ceil_div<int64_t>(tiles * passes, gpu.sms);
  const bool costs_a_wave = passes > 1 && 2 * tiles * passes > gpu.sms;
  return gpu.has_clusters() && k_tiles >= 12 && share <= 8 && !costs_a_wave ? 2 : 1;
}

// The work of the busiest of `sms`, in bytes. The denser formats take the time of their unpacking.
int64_t load_of(const Weight& weight, int sms, int splits) {
  const int bytes = k_tile_bytes_of(layout_of(weight.type));
  return ceil_div<int64_t>(tiles_of(weight), sms / splits) * GemvPlan::kTileRows *
         ceil_div(k_tiles_of(weight), splits) * (bytes < 144 ? 168 : bytes);
}

// What follows from x alone.
GemvPlan plan_passes(const GemmParams& params) {
  GemvPlan plan{};
  plan.n8_tiles = size_of(params.dtype) == 2 && params.rows > 8 ? 2 : 1;
  plan.passes = ceil_div<int>(params.rows, 8 * plan.n8_tiles);
  plan.x_pairs = ceil_div(min<int>(params.rows, 8 * plan.n8_tiles), 2);
  plan.x_pairs_log2 = std::bit_width<unsigned>(plan.x_pairs - 1);
  return plan;
}

// `share` is an SM's tiles. Returns whether two warp groups would be done after a few steps.
bool plan_phases(GemvPlan& plan, const GemmParams& params, const Gpu& gpu, int64_t share) {
  const Layout& layout = layout_of(params.weight.type);
  const int element_bytes = size_of(params.dtype);
  const int k_tile_bytes = k_tile_bytes_of(layout);
  const int row_k_tiles = plan.split_columns / kTileK;
  const bool may_use_tma = gpu.tma && allows_tma(params.weight, layout);
  const int min_tma_bytes =
      layout.alignment < 16 && (share == 1 || share > 16) ? kMinWidenedTmaBytes : kMinTmaBytes;

  // TMA leaves room for more than eight warps, which can save a phase. With several phases their
  // accumulators would crowd a block that has many tiles.
  const int tma_warps = GemvPlan::max_warps(element_bytes, plan.n8_tiles, true);
  const int fewest_phases = ceil_div(row_k_tiles, tma_warps);
  const bool needs_more_warps = may_use_tma && holds_wide_phases(gpu) && k_tile_bytes < 256 &&
                                tma_warps < 16 && fewest_phases < ceil_div(row_k_tiles, 8) &&
                                (fewest_phases == 1 || (plan.n8_tiles == 2 && share <= 8)) &&
                                even_share(row_k_tiles, tma_warps) * k_tile_bytes >= min_tma_bytes;
  const int max_warps = holds_wide_phases(gpu)
                            ? GemvPlan::max_warps(element_bytes, plan.n8_tiles, needs_more_warps)
                            : 8;

  // Wide phases take fewer copies. Narrow ones start sooner, which counts where a step or x is
  // large, or where the block is brief.
  const bool is_brief = share > 1 && row_k_tiles > 8 && share * row_k_tiles <= 48 &&
                        (holds_wide_phases(gpu) || plan.x_pairs == 1);
  const bool is_one_phase = row_k_tiles <= max_warps && k_tile_bytes < 256;
  const bool is_wide = plan.x_pairs == 1 ? !is_brief && (is_one_phase || k_tile_bytes < 200)
                                         : is_one_phase && share > 8;
  const bool streams_whole_rows = plan.x_pairs == 1 && share > 8 && holds_wide_phases(gpu) &&
                                  row_k_tiles * k_tile_bytes <= kMaxWholeRowBytes;
  const int widest =
      min(is_wide || needs_more_warps || streams_whole_rows ? max_warps : 8,
          k_tile_bytes < 256 || streams_whole_rows ? max_warps : kMaxRowBytes / k_tile_bytes);
  plan.k_tiles = ceil_div(row_k_tiles, ceil_div(row_k_tiles, widest));
  plan.x_pitch = (plan.k_tiles * kTileK + 16) * element_bytes;  // the padding avoids bank conflicts
  const int copied = pitch_for(plan.k_tiles * k_tile_bytes, layout.alignment);
  // TMA's one thread falls behind beside warps that are busy with lookups for several rows of x.
  const bool is_busy = layout.is_looked_up && plan.x_pairs > 1 && share * row_k_tiles > 48 &&
                       (8 * k_tile_bytes < kMinTmaBytes || row_k_tiles <= 8 * plan.n8_tiles);
  // It also holds up a single tile behind the rows of x, unless the block can start early on an
  // idle SM, or read early.
  const bool starts_late = share == 1 && plan.x_pairs > 2 && !params.has_constant_weight &&
                           2 * tiles_of(params.weight) * plan.splits > gpu.sms;
  plan.uses_tma =
      needs_more_warps || (may_use_tma && copied >= min_tma_bytes && !is_busy && !starts_late);
  // The stages of the densest formats are padded, or x would take too many steps.
  const int x_rows = min(2 * plan.x_pairs,
                         (k_tile_bytes < 128 && holds_wide_phases(gpu) ? 16 : 8) / element_bytes);
  plan.pitch = max(copied, pitch_for(ceil_div(x_rows * plan.x_pitch, GemvPlan::kTileRows), 16));

  // Half a warp stores each pair of rows of x.
  const int min_warp_groups = ceil_div(1 << plan.x_pairs_log2, 2 * plan.k_tiles);
  plan.warp_groups = max<int>(min<int64_t>(max_warps / plan.k_tiles, share), min_warp_groups);
  plan.tiles_at_once = 2 * plan.warps() >> plan.x_pairs_log2;
  return is_brief;
}

// `gpu` has the SMs that this GEMV gets.
GemvPlan plan_blocks(const GemmParams& params, const Gpu& gpu, int splits) {
  GemvPlan plan = plan_passes(params);
  plan.splits = splits;
  plan.split_columns = ceil_div(k_tiles_of(params.weight), splits) * kTileK;
  const int64_t tiles = tiles_of(params.weight);
  const int64_t wave = max(gpu.sms / (plan.passes * splits), 1);
  const int64_t share = ceil_div(tiles, wave);
  const bool is_brief = plan_phases(plan, params, gpu, share);

  const Layout& layout = layout_of(params.weight.type);
  const int stage_bytes = GemvPlan::kTileRows * plan.pitch;
  const int step_bytes =
      GemvPlan::kTileRows * pitch_for(plan.k_tiles * k_tile_bytes_of(layout), layout.alignment);
  const int fixed_bytes = GemvPlan::kFixedBytes + layout.codebook_bytes;
  const bool has_phases = plan.k_tiles * kTileK < plan.split_columns;
  plan.terms = has_phases ? plan.warps() : plan.k_tiles;
  const int tile_bytes = plan.terms * plan.x_pairs * kAccumulatorBytes;
  plan.x_rows_per_step = stage_bytes / plan.x_pitch;
  const int in_flight =
      holds_wide_phases(gpu) && plan.n8_tiles == 2 ? kBytesInFlightForTwoN8Tiles : kBytesInFlight;
  plan.steps_in_flight =
      is_brief ? 2 : std::clamp(in_flight / step_bytes, 2, GemvPlan::kMaxStages / 2);

  // Where x comes again and again, it has stages of its own. The pipeline gives up most of its
  // stages if the accumulators of one wave then fit, and otherwise a quarter of the room.
  const int x_rows = min<int>(params.rows, 8 * plan.n8_tiles);
  const int spare = (has_phases ? ceil_div(x_rows, plan.x_rows_per_step) + 1 : 0) +
                    (holds_wide_phases(gpu) ? 1 : 0);
  const int wanted = max(plan.steps_in_flight + spare, plan.warp_groups + 1);
  const int room = gpu.shared_bytes - fixed_bytes;
  const int min_stages = holds_wide_phases(gpu) || share <= 16 ? 2 : 3;
  const bool fits_one_wave = share * tile_bytes + min_stages * stage_bytes <= room;
  const int reserved = min<int64_t>(fits_one_wave ? room : room / 4, share * tile_bytes);
  plan.stages = std::min({wanted, GemvPlan::kMaxStages, (room - reserved) / stage_bytes});
  plan.steps_in_flight = min(plan.steps_in_flight, plan.stages);
  const int free_stages = plan.stages - ceil_div(x_rows, plan.x_rows_per_step);
  plan.reads_early =
      params.has_constant_weight && plan.uses_tma && free_stages >= min<int>(share, 2);
  plan.first_steps = !plan.reads_early && share > 4 && 3 * step_bytes <= kBytesInFlight ? 3 : 2;
  const int max_tiles = (room - plan.stages * stage_bytes) / tile_bytes;

  plan.blocks = min(tiles, ceil_div(tiles, max_tiles * wave) * wave);
  plan.tiles = tiles / plan.blocks;
  plan.longer_blocks = tiles % plan.blocks;
  plan.shared_bytes =
      fixed_bytes + plan.stages * stage_bytes + ceil_div<int64_t>(tiles, plan.blocks) * tile_bytes;
  if (gpu.pdl) plan.shared_bytes = max(plan.shared_bytes, over_half_of_shared_bytes(gpu));
  return plan;
}

}  // namespace

GemvPlan plan_gemv(const GemmParams& params, const Gpu& gpu) {
  const Weight& weight = params.weight;
  return plan_blocks(
      params, gpu,
      splits_for(tiles_of(weight), k_tiles_of(weight), plan_passes(params).passes, gpu));
}

MultiGemvPlan plan_multi_gemv(const MultiGemvParams& params, const Gpu& gpu) {
  const std::span<const GemmParams> parts = params.parts;
  int64_t tiles = 0;
  for (const GemmParams& part : parts) tiles += tiles_of(part.weight);
  const int splits = splits_for(tiles, k_tiles_of(parts[0].weight), 1, gpu);

  // Each SM, or cluster, goes to the slowest part that has a use for it.
  std::array<int, MultiGemvParams::kMaxParts> sms{};
  std::array<int64_t, MultiGemvParams::kMaxParts> loads{};
  const auto give = [&](size_t i) {
    sms[i] += splits;
    const int64_t load = load_of(parts[i].weight, sms[i], splits);
    // Later parts' blocks start last, and have the least time to prefetch.
    const int64_t delay = i == 0 ? 0 : min<int64_t>(load / 2, kBytesInFlight);
    loads[i] = sms[i] / splits < tiles_of(parts[i].weight) ? load + delay : 0;
  };
  for (size_t i = 0; i < parts.size(); ++i) give(i);
  for (int left = gpu.sms / splits - int(parts.size()); left > 0; --left)
    give(std::max_element(loads.begin(), loads.end()) - loads.begin());

  MultiGemvPlan plans{};
  for (size_t i = 0; i < parts.size(); ++i) {
    Gpu share = gpu;
    share.sms = sms[i];
    plans[i] = plan_blocks(parts[i], share, splits);
  }
  return plans;
}

}  // namespace opkiln::kernels::gguf
