#include "kernels/gguf/plan/experts.h"

#include <algorithm>

#include "kernels/gguf/plan/one_row.h"
#include "kernels/gguf/plan/route.h"
#include "kernels/gguf/plan/transposed.h"

namespace opkiln::kernels::gguf {
namespace {

constexpr int kTileRows = GemvPlan::kTileRows;
// With more tokens for each expert on average, the GEMM is quicker.
constexpr int kMaxGemvRows = 12;
// With more, it pays to take 16 at once, though fewer warps then fit.
constexpr int kMaxNarrowRows = 6;
constexpr int kMinTmaRunBytes = 256;

// For up to `warps` consumers.
GroupedGemvPlan plan_steps(const ExpertParams& p, const Gpu& gpu, int warps) {
  GroupedGemvPlan plan{.k_tiles = ceil_div(p.columns, kTileK)};
  plan.splits = plan.phase_k_tiles = even_share(plan.k_tiles, warps);
  const bool has_whole_rows = plan.phase_k_tiles == plan.k_tiles;
  const int groups = warps / plan.splits;
  plan.warp_groups = groups;
  const int halves = p.is_gated ? 1 : 2;
  plan.quad_rows = groups;
  plan.step_rows = 8 * groups * halves;
  plan.row_steps = ceil_div(p.rows, plan.step_rows);
  plan.half_rows = p.is_gated ? 0 : 8 * groups;
  // Rows that are 8 apart start alike within 16 bytes, and so stay in banks of their own.
  if (groups == 1 && p.routed.row_stride % 16 != 0 && p.rows % 64 == 0) {
    plan.quad_rows = 8;
    plan.step_rows = 64;
    plan.step_shift = p.is_gated ? 3 : 2;
    plan.half_rows = p.is_gated ? 0 : 4;
  }

  plan.stages_offset = GroupedGemvPlan::kBarrierBytes;
  for (int i = 0; i < 1 + p.shared.is_given(); ++i) {
    const ExpertWeight& weight = i == 0 ? p.routed : p.shared;
    const Layout& format = layout_of(weight.type);
    StageLayout& layout = plan.layouts[i];
    layout.k_tile_bytes = k_tile_bytes_of(format);
    layout.row_bytes = p.columns / format.block_values * format.block_bytes;
    layout.run_rows = has_whole_rows && weight.row_stride == layout.row_bytes ? groups : 1;
    layout.runs = kTileRows * groups / layout.run_rows;
    const int run_bytes =
        layout.run_rows * min(layout.row_bytes, plan.phase_k_tiles * layout.k_tile_bytes);
    layout.pitch = pitch_for(run_bytes, format.alignment);
    if (format.codebook_bytes > 0) layout.codebook_offset = plan.stages_offset;
    plan.stages_offset += format.codebook_bytes;
    plan.stage_bytes = max(plan.stage_bytes, layout.runs * layout.pitch);
    if (i == 0) plan.uses_tma = gpu.tma && run_bytes >= kMinTmaRunBytes;
  }
  return plan;
}

// Returns false unless `min_stages` fit.
bool lay_out(GroupedGemvPlan& plan, int result_bytes, int min_stages, const Gpu& gpu) {
  plan.stages = min((gpu.shared_bytes - plan.stages_offset - result_bytes) / plan.stage_bytes,
                    GroupedGemvPlan::kMaxStages);
  plan.results_offset = plan.stages_offset + plan.stages * plan.stage_bytes;
  plan.shared_bytes = plan.results_offset + result_bytes;
  if (gpu.pdl) plan.shared_bytes = max(plan.shared_bytes, over_half_of_shared_bytes(gpu));
  return plan.stages >= min_stages;
}

bool allows_gemv(const ExpertParams& p) {
  return p.columns >= kTileK && p.columns <= 1 << 20 && p.columns % 32 == 0 &&
         p.rows % kTileRows == 0 && int64_t{p.pairs} * p.rows <= 1 << 24 && p.pairs <= 1 << 14;
}

}  // namespace

GroupedGemvPlan plan_grouped_gemv(const ExpertParams& p, const Gpu& gpu) {
  const int k_tiles = ceil_div(p.columns, kTileK);
  const int blocks = max(gpu.sms, 2);
  const int x_rows = p.groups.sizes.rows[0];
  // A block lists its groups.
  const int listed = 3 * ceil_div(p.pairs + p.shared_rows, blocks) + 3;
  // As many warps as leave room for three stages, or two if that keeps rows whole.
  for (int warps = GroupedGemvPlan::max_consumers(x_rows);; --warps) {
    GroupedGemvPlan plan = plan_steps(p, gpu, warps);
    plan.blocks = blocks;
    // One warp starts a copy about every 90 ns. Many warp groups need the epilogue more.
    plan.producers = plan.uses_tma && plan.warp_groups > 2 ? 1 : 2;
    plan.buffer_cells = plan.consumers() * 4 * x_rows;
    const int result_bytes = 16 * (GroupedGemvPlan::kBuffers * (1 + plan.buffer_cells) + listed);
    if (lay_out(plan, result_bytes, warps == k_tiles || warps == 1 ? 2 : 3, gpu)) return plan;
  }
}

ExpertRoute expert_route(std::span<const ExpertParams> products, const Gpu& gpu) {
  const ExpertParams& first = products[0];
  const auto all = [&](auto test) { return std::ranges::all_of(products, test); };
  if (size_of(first.dtype) != 2 || first.pairs == 0 || first.rows == 0 || first.columns == 0)
    return ExpertRoute::kPlain;
  if (first.is_transposed) {
    return can_transpose(first.routed.type, first.rows, first.columns) ? ExpertRoute::kTransposed
                                                                       : ExpertRoute::kPlain;
  }
  if (!all([](const ExpertParams& p) { return p.columns % 8 == 0; })) return ExpertRoute::kPlain;
  if (!all(allows_gemv) || first.pairs > int64_t{kMaxGemvRows} * first.experts)
    return ExpertRoute::kGemm;
  return all([&](const ExpertParams& p) { return plan_one_row(p, gpu).blocks > 0; })
             ? ExpertRoute::kOneToken
             : ExpertRoute::kGemv;
}

moe::GroupSizes group_sizes(ExpertRoute route, int pairs, int experts, const Gpu& gpu) {
  if (route == ExpertRoute::kPlain) return {1, {kPlainGroupRows}};
  if (route == ExpertRoute::kTransposed) return {1, {TransposedPlan::x_rows(gpu.wgmma)}};
  if (route != ExpertRoute::kGemm) {
    const int rows = pairs > kMaxNarrowRows * int64_t{experts} ? 16 : 8;
    return {2, {rows, GroupedGemvPlan::narrow_rows(rows)}};
  }
  // The GEMM takes a launch for each size, so those that would seldom be filled are left out.
  moe::GroupSizes sizes{};
  for (const int rows : {256, 128, 96, 64, 32}) {
    const bool is_wanted = rows == 32 || int64_t{rows} * experts < 4 * int64_t{pairs};
    if (is_wanted && has_gemm_tile(rows, gpu)) sizes.rows[sizes.lists++] = rows;
  }
  return sizes;
}

}  // namespace opkiln::kernels::gguf
