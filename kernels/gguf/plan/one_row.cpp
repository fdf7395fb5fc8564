#include "kernels/gguf/plan/one_row.h"

#include <algorithm>
#include <numeric>

namespace opkiln::kernels::gguf {
namespace {

using Plan = OneRowPlan;

// This much keeps memory busy, and more delays the first stage. But a gated product whose weights
// are known early fills its stages during attention, so it takes all the room there is.
constexpr int kRingBytes = 76 * 1024;
// A gated product lies between two smaller ones, which leave it so much more than half of an SM.
constexpr int kGatedExtraBytes = 24 * 1024;
// In a product with more rounds, starting and ending count for little, and gemv/'s 16 warps unpack
// faster. That leaves formats that are quick to unpack, if they can be read early.
constexpr int kMaxBriefRounds = 4;
constexpr int kMaxEarlyRounds = 6;
constexpr int kMinQuickKTileBytes = 136;
constexpr int kMinTmaPitch = 256;
// Past this, a block's offsets would overflow.
constexpr int64_t kMaxRowStride = 1 << 22;

// With PDL the next launch's block takes the other half of an SM, if that is enough for it.
int room_of(const Plan& plan, const Gpu& gpu) {
  if (!gpu.pdl || !holds_wide_phases(gpu)) return gpu.shared_bytes;
  const bool is_larger = plan.mode == OneRowMode::kDense && plan.is_gated;
  return half_of_shared_bytes(gpu) + (is_larger ? kGatedExtraBytes : -128);
}

int table_bytes(int phases) { return Plan::kMaxWarps * phases * Plan::kPhaseBytes; }

bool takes_rows(int64_t rows, int64_t columns, int64_t row_stride) {
  return rows % 2 == 0 && rows <= 1 << 24 && columns >= kTileK && columns % 32 == 0 &&
         columns <= int64_t{kTileK} * Plan::kMaxWarps * Plan::kMaxPhases &&
         row_stride <= kMaxRowStride;
}

// Without `up`, a pair is two neighbouring rows.
OneRowPart part_of(int type, int rows, int columns, int64_t row_stride, ExpertMatrices first,
                   ExpertMatrices up = {}) {
  const Layout& layout = layout_of(type);
  const int step = up.data == nullptr ? 2 : 1;
  if (step == 2) {
    up = {first.data + row_stride,
          first.bias == nullptr ? nullptr : static_cast<const uint16_t*>(first.bias) + 1,
          first.scale == nullptr ? nullptr : first.scale + 1};
  }
  return {.type = type,
          .k_tile_bytes = k_tile_bytes_of(layout),
          .row_bytes = columns / layout.block_values * layout.block_bytes,
          .pair_stride = static_cast<int>(step * row_stride),
          .rows = {first.data, up.data},
          .pairs = rows / step,
          .pair_step = step,
          .bias = {first.bias, up.bias},
          .scale = {first.scale, up.scale}};
}

// Copies widen each row to multiples of 16 bytes, which must stay within the tensor.
bool ends_aligned(const OneRowPart& part) {
  const int64_t bytes = int64_t{part.pairs - 1} * part.pair_stride + part.row_bytes;
  return (reinterpret_cast<uintptr_t>(part.rows[1]) + bytes) % 16 == 0;
}

// Returns the most tiles that a block has.
int divide_rows(OneRowPart& part, int sms) {
  const int waves = ceil_div(part.pairs, sms * Plan::kMaxTiles * Plan::kTilePairs);
  part.blocks = min(waves * sms, ceil_div(part.pairs, Plan::kTilePairs / 2));
  part.block_pairs = part.pairs / part.blocks;
  part.longer_blocks = part.pairs % part.blocks;
  return ceil_div(part.block_pairs + (part.longer_blocks > 0), Plan::kTilePairs);
}

// Pairs keep their offsets from multiples of 16, so their loads could meet in a bank. With this
// pitch the offsets fall from bank to bank in the smallest steps, which leaves the most room.
int spread_pitch(int least, int pair_stride) {
  const int shift = pair_stride % 16;
  const int step = std::gcd(shift, 16);
  int pitch = least;
  while ((pitch / 16 * shift + step) % min(8 * step, 16) != 0) pitch += 32;
  return pitch;
}

void lay_out_stage(OneRowPart& part, int splits, const Gpu& gpu) {
  const int bytes = min(splits * part.k_tile_bytes, part.row_bytes);
  part.splits = splits;
  part.phases = ceil_div(part.row_bytes, bytes);
  part.joins_pairs = bytes == part.row_bytes && part.rows[1] == part.rows[0] + bytes;
  part.pitch = pitch_for(bytes << part.joins_pairs, layout_of(part.type).alignment);
  if (layout_of(part.type).alignment == 1) part.pitch = spread_pitch(part.pitch, part.pair_stride);
  part.lower_offset = part.joins_pairs ? bytes : Plan::kTilePairs * part.pitch;
  part.stage_bytes = (part.joins_pairs ? 1 : 2) * Plan::kTilePairs * part.pitch;
  part.uses_tma = gpu.tma && part.pitch >= kMinTmaPitch;
}

// Returns its end.
int place_codebook(OneRowPart& part, int offset) {
  const int bytes = layout_of(part.type).codebook_bytes;
  part.codebook_offset = bytes > 0 ? offset : 0;
  return offset + bytes;
}

int rounds_of(const OneRowPart& part) { return part.tiles / part.warp_groups * part.phases; }

// Of a round in which each warp has a K tile, on an H100.
int round_nanoseconds(const OneRowPart& part) {
  const int multiplying = 270 + 160 * ceil_div(part.warp_groups * part.splits, 4);
  const int copying = 20 * part.warp_groups * part.stage_bytes / part.pitch;
  return max(multiplying, copying) + copying / 4;
}

// Warp groups take the tiles in turn. Of the shapes that fit, the quickest wins.
bool plan_warp_groups(Plan& plan, OneRowPart& part, int tiles, const Gpu& gpu) {
  OneRowPart best{};
  int least = 0;
  for (int splits = min(plan.k_tiles, Plan::kMaxWarps); splits > 0; --splits) {
    if (even_share(plan.k_tiles, splits) < splits) continue;
    lay_out_stage(part, splits, gpu);
    for (int warp_groups = min(tiles, Plan::kMaxWarps / splits); warp_groups > 0; --warp_groups) {
      part.warp_groups = part.tile_step = warp_groups;
      part.tiles = round_up(tiles, warp_groups);
      part.stage_offset =
          place_codebook(part, Plan::kBarrierBytes + part.tiles * Plan::kTileSumBytes);
      const int room = room_of(plan, gpu) - part.stage_offset - table_bytes(part.phases);
      const int rounds = rounds_of(part);
      const int bytes = warp_groups * part.stage_bytes;
      const int wanted =
          plan.reads_weights_early && plan.is_gated ? rounds : max(kRingBytes / bytes, 3);
      part.stages = std::min({rounds, wanted, room / bytes, Plan::kMaxStages / warp_groups});
      const bool fits = part.stages >= min(rounds, 2) && part.tiles <= Plan::kMaxTiles &&
                        part.phases <= Plan::kMaxPhases;
      const int time = rounds * round_nanoseconds(part) * (part.stages < min(rounds, 3) ? 11 : 10);
      if (!fits || (least > 0 && time >= least)) continue;
      least = time;
      best = part;
    }
  }
  if (least == 0) return false;
  part = best;
  plan.warp_phases = max<int>(plan.warp_phases, part.phases);
  plan.warps = max(plan.warps, part.warp_groups * part.splits);
  plan.table_offset =
      max(plan.table_offset, part.stage_offset + part.warp_groups * part.stages * part.stage_bytes);
  return true;
}

Plan finished(Plan plan, const Gpu& gpu) {
  for (int i = 0; i + 1 < MultiGemvParams::kMaxParts; ++i) {
    const bool has_next = i + 1 < plan.part_count && plan.mode != OneRowMode::kExpertSum;
    plan.ends[i] = has_next ? plan.parts[i + 1].first_block : plan.blocks;
  }
  plan.warms_up = gpu.pdl && !plan.reads_weights_early;
  plan.shared_bytes = plan.table_offset + table_bytes(plan.warp_phases);
  // One part's stages may not fit beside another's table.
  return plan.shared_bytes <= gpu.shared_bytes ? plan : Plan{};
}

Plan plan_gated_experts(Plan plan, const Gpu& gpu) {
  const int sms = max(gpu.sms / (plan.choice.top_k + plan.part_count - 1), 1);
  for (OneRowPart& part : std::span(plan.parts, plan.part_count)) {
    if (!plan_warp_groups(plan, part, divide_rows(part, sms), gpu)) return {};
    part.first_block = plan.blocks;
    plan.blocks += part.blocks * (plan.blocks == 0 ? plan.choice.top_k : 1);
  }
  return finished(plan, gpu);
}

// The shared expert has a warp group of its own, after the others.
bool plan_sum_warp_groups(Plan& plan, int most_warp_groups, int first_offset, const Gpu& gpu) {
  OneRowPart& routed = plan.parts[0];
  OneRowPart& shared = plan.parts[1];
  routed.warp_groups = even_share(plan.choice.top_k, most_warp_groups);
  shared.warp_groups = plan.part_count - 1;
  shared.uses_tma = routed.uses_tma;
  plan.warp_phases = routed.phases * ceil_div(plan.choice.top_k, routed.warp_groups);
  const int warp_groups = routed.warp_groups + shared.warp_groups;
  const int bytes =
      routed.warp_groups * routed.stage_bytes + shared.warp_groups * shared.stage_bytes;
  const int room = room_of(plan, gpu) - first_offset - table_bytes(plan.warp_phases);
  const int rounds = routed.tiles * plan.warp_phases;
  routed.stages = shared.stages =
      std::min({rounds, max(kRingBytes / bytes, 3), room / bytes, Plan::kMaxStages / warp_groups});
  routed.stage_offset = first_offset;
  shared.stage_offset = first_offset + routed.stages * routed.warp_groups * routed.stage_bytes;
  plan.table_offset = first_offset + routed.stages * bytes;
  plan.warps = warp_groups * routed.splits;
  return routed.stages >= min(rounds, 2) && plan.warp_phases <= Plan::kMaxPhases;
}

// The longest phases that fit win.
Plan plan_expert_sum(Plan plan, const Gpu& gpu) {
  const std::span parts(plan.parts, plan.part_count);
  for (OneRowPart& part : parts) {
    part.tiles = divide_rows(part, gpu.sms);
    part.tile_step = 1;
  }
  plan.blocks = parts[0].blocks;
  plan.last_scale = plan.experts * 2 * parts[0].pairs - 1;
  int offset = Plan::kBarrierBytes + parts[0].tiles * Plan::kTileSumBytes;
  for (OneRowPart& part : parts) offset = place_codebook(part, offset);
  for (int most = min(plan.k_tiles, Plan::kMaxWarps / plan.part_count); most > 0; --most) {
    const int splits = even_share(plan.k_tiles, most);
    for (OneRowPart& part : parts) lay_out_stage(part, splits, gpu);
    for (int warp_groups = Plan::kMaxWarps / splits - (plan.part_count - 1); warp_groups > 0;
         --warp_groups) {
      if (plan_sum_warp_groups(plan, warp_groups, offset, gpu)) return finished(plan, gpu);
    }
  }
  return {};
}

// Each SM goes to the part with the most work for one. The denser formats take the time of their
// unpacking.
std::array<int, MultiGemvParams::kMaxParts> share_sms(std::span<const OneRowPart> parts, int all) {
  if (parts.size() == 1) return {all};
  std::array<int, MultiGemvParams::kMaxParts> sms{1, 1, 1, 1};
  const auto load = [&](size_t i) {
    return int64_t{ceil_div(parts[i].pairs, sms[i])} * max(parts[i].k_tile_bytes, 144);
  };
  for (auto left = all - std::ssize(parts); left > 0; --left) {
    size_t busiest = 0;
    for (size_t i = 1; i < parts.size(); ++i) busiest = load(i) > load(busiest) ? i : busiest;
    ++sms[busiest];
  }
  return sms;
}

}  // namespace

Plan plan_one_row(std::span<const GemmParams> products, const Gpu& gpu) {
  const GemmParams& first = products[0];
  const int count = static_cast<int>(products.size());
  if (first.rows != 1 || size_of(first.dtype) != 2 || count > gpu.sms) return {};
  const bool is_early = std::ranges::all_of(products, &GemmParams::has_constant_weight);
  Plan plan{.mode = OneRowMode::kDense,
            .trigger = is_early ? Trigger::kAfterLastCopy : Trigger::kAfterWait,
            .is_gated = first.is_gated,
            .reads_weights_early = is_early,
            .has_float32_norm = first.has_float32_norm,
            .part_count = count,
            .columns = static_cast<int>(first.weight.columns),
            .k_tiles = k_tiles_of(first.weight),
            .x = first.x,
            .norm_weight = first.norm_weight,
            .epsilon = first.epsilon,
            .residual = first.residual,
            .gate = first.gate};
  for (int i = 0; i < count; ++i) {
    const GemmParams& p = products[i];
    if (!takes_rows(p.weight.rows, p.weight.columns, p.weight.row_stride)) return {};
    plan.parts[i] = part_of(p.weight.type, static_cast<int>(p.weight.rows), plan.columns,
                            p.weight.row_stride, {p.weight.data, p.bias, p.scale});
    plan.parts[i].out = p.out;
    if (!ends_aligned(plan.parts[i])) return {};
  }
  const auto sms = share_sms({plan.parts, products.size()}, gpu.sms);
  for (int i = 0; i < count; ++i) {
    OneRowPart& part = plan.parts[i];
    if (!plan_warp_groups(plan, part, divide_rows(part, sms[i]), gpu)) return {};
    const bool streams =
        is_early && part.k_tile_bytes >= kMinQuickKTileBytes && part.blocks <= sms[i];
    if (rounds_of(part) > (is_early ? kMaxEarlyRounds : kMaxBriefRounds) && !streams) return {};
    part.first_block = plan.blocks;
    plan.blocks += part.blocks;
  }
  return finished(plan, gpu);
}

Plan plan_one_row(const ExpertParams& p, const Gpu& gpu) {
  // The sum reads the choice before its wait, so the gated product must not start it any sooner.
  Plan plan{.mode = p.is_gated ? OneRowMode::kGatedExpert : OneRowMode::kExpertSum,
            .trigger = p.follows_gate ? Trigger::kAtOnce : Trigger::kAfterWait,
            .is_gated = p.is_gated,
            .reads_weights_early = p.follows_gate,
            .part_count = 1 + p.shared.is_given(),
            .columns = p.columns,
            .k_tiles = ceil_div(p.columns, kTileK),
            .x = p.x,
            .choice = p.choice,
            .experts = p.experts,
            .residual = p.residual,
            .gate = p.gate};
  if (p.choice.top_k == 0 || p.choice.top_k + p.shared.is_given() > Plan::kMaxExperts ||
      int64_t{p.experts} * p.rows > 1 << 30)
    return {};
  for (int i = 0; i < plan.part_count; ++i) {
    const ExpertWeight& weight = i == 0 ? p.routed : p.shared;
    if (!takes_rows(p.rows, p.columns, weight.row_stride) || weight.expert_stride % 16 != 0)
      return {};
    OneRowPart& part = plan.parts[i] =
        part_of(weight.type, p.rows, p.columns, weight.row_stride, weight.first, weight.up);
    part.expert_stride = weight.expert_stride;
    part.out = p.out;
  }
  return p.is_gated ? plan_gated_experts(plan, gpu) : plan_expert_sum(plan, gpu);
}

}  // namespace opkiln::kernels::gguf
