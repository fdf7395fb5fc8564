#include "kernels/gguf/plan/transposed.h"

#include "kernels/gguf/plan/experts.h"

namespace opkiln::kernels::gguf {
namespace {

// Past this the kernels' 32-bit counters could overflow.
constexpr int64_t kMaxSize = 1 << 20;

// The splits that take the least time, which is counted in steps of the main loop.
int best_splits(const TransposedParams& p, int64_t tiles, int steps, const Gpu& gpu) {
  constexpr int kMaxSplits = 64;
  constexpr double kStepsToStart = 4;
  constexpr double kPartialSumsPerStep = 3e5;  // that are stored and added up in that time
  const auto time_of = [&](int splits) {
    const double sums = splits == 1 ? 0 : double(splits) * p.rows * double(p.weight.columns);
    return double(ceil_div<int64_t>(tiles * splits, gpu.sms)) *
               (ceil_div(steps, splits) + kStepsToStart) +
           sums / kPartialSumsPerStep;
  };
  int best = 1;
  for (int splits = 2; splits <= min(steps, kMaxSplits); ++splits) {
    if (time_of(splits) < time_of(best)) best = splits;
  }
  return best;
}

}  // namespace

bool can_transpose(int type, int64_t rows, int64_t columns) {
  return rows % 8 == 0 && columns % (layout_of(type).is_quantized() ? 8 : kTileK) == 0;
}

bool suits_transposed(const GemmParams& p, const Gpu& gpu) {
  const Weight& weight = p.weight;
  // Each tile of rows dequantizes the weight anew, and a small weight has many partial sums beside
  // its own bytes. So it is the quicker for at most two tiles, or without wgmma for one.
  const int tile = TransposedPlan::x_rows(gpu.wgmma);
  const bool is_large = weight.rows * weight.columns >= 3 << (gpu.wgmma ? 22 : 24);
  const int max_rows = gpu.wgmma ? (is_large ? 2 * tile : 64) : (is_large ? tile : 32);
  return size_of(p.dtype) == 2 && layout_of(weight.type).is_quantized() &&
         can_transpose(weight.type, weight.rows, weight.columns) &&
         max(weight.rows, weight.columns) <= kMaxSize && p.rows <= max_rows;
}

TransposedPlan plan_transposed(const TransposedParams& p, const Gpu& gpu) {
  const Layout& layout = layout_of(p.weight.type);
  const int x_rows = TransposedPlan::x_rows(gpu.wgmma);
  const bool is_grouped = p.groups.lists != nullptr;
  TransposedPlan plan{
      .column_tiles = k_tiles_of(p.weight),
      .x_tiles = is_grouped ? max_groups(p.rows, p.experts, x_rows) : ceil_div(p.rows, x_rows),
      .k_tile_bytes = k_tile_bytes_of(layout),
      .row_bytes = static_cast<int>(p.weight.columns / layout.block_values * layout.block_bytes)};
  plan.pitch = layout.is_quantized() ? pitch_for(plan.k_tile_bytes, layout.alignment) : 0;
  const int steps = ceil_div<int>(p.weight.rows, TransposedPlan::kStepRows);
  const int64_t tiles = int64_t{plan.column_tiles} * plan.x_tiles;
  plan.steps_per_split = ceil_div(steps, is_grouped ? 1 : best_splits(p, tiles, steps, gpu));
  plan.splits = ceil_div(steps, plan.steps_per_split);
  return plan;
}

}  // namespace opkiln::kernels::gguf
