#include "kernels/gguf/plan.h"

#include <algorithm>
#include <limits>

namespace opkiln::kernels::gguf {
namespace {

// Past these sizes the kernels' 32-bit counters would overflow.
constexpr int64_t kMostColumns = int64_t{1} << 28;
constexpr int64_t kMostWeightRows = int64_t{1} << 30;

// Fewer leave memory idle. With more, some SMs starve the others, and the last one ends later.
constexpr int kBytesInFlight = 56 * 1024;
// A bulk copy takes about 40 ns to start, however short it is.
constexpr int kLeastBulkBytes = 768;
constexpr int kSumBytes = 16;  // of one lane

// In microseconds on an H100.
constexpr double kJobMicroseconds = 2;
constexpr double kSplitMicroseconds = 2.5;
constexpr double kBytesPerMicrosecond = 3e6;
constexpr int64_t kMostPartialSumBytes = int64_t{32} << 20;

double span_microseconds(int x_rows, const Gpu& gpu) {
  return gpu.hopper ? 1.1 + 0.0065 * x_rows : 2.6;
}

// Bulk copies widen each row to multiples of 16 bytes, and cannot fill up a span with zeros.
bool allows_bulk_copies(const Weight& weight, const Layout& layout) {
  const int64_t bytes = (weight.rows - 1) * weight.row_stride +
                        weight.columns / layout.block_values * layout.block_bytes;
  return weight.columns % kSpan == 0 &&
         (reinterpret_cast<uintptr_t>(weight.data) + bytes) % 16 == 0;
}

}  // namespace

Route route_for(const Product& product, const Gpu& gpu) {
  const Weight& weight = product.weight;
  if (weight.columns > kMostColumns || weight.rows > kMostWeightRows ||
      product.dtype == DType::kFloat64)
    return Route::kDense;
  // Each limit on the rows of x is where the next route measures faster on an H100.
  const bool is_quantized = !layout_of(weight.type).dtype.has_value();
  if (product.dtype == DType::kFloat32)
    return is_quantized && product.rows <= 192 ? Route::kFewRows : Route::kDense;
  if (is_quantized && product.rows <= (gpu.hopper ? 16 : 32)) return Route::kFewRows;
  const int most_rows = !gpu.hopper ? 128 : is_quantized ? 3072 : 512;
  // Copies of x move 16 bytes at a time.
  return weight.columns % 8 == 0 && product.rows <= most_rows ? Route::kTiles : Route::kDense;
}

FewRowsPlan plan_few_rows(const Product& product, const Gpu& gpu) {
  const Weight& weight = product.weight;
  const Layout& layout = layout_of(weight.type);
  const int element_bytes = size_of(product.dtype);
  const int span_bytes = kSpan / layout.block_values * layout.block_bytes;
  const int row_spans = ceil_div<int>(weight.columns, kSpan);

  FewRowsPlan plan{};
  plan.octets = element_bytes == 2 && product.rows > 8 ? 2 : 1;
  plan.passes = ceil_div<int>(product.rows, 8 * plan.octets);
  const int x_rows = lesser<int>(product.rows, 8 * plan.octets);
  plan.summing_lanes = 8 * ceil_div(x_rows, 2);

  const int64_t tiles = ceil_div<int64_t>(weight.rows, FewRowsPlan::kTileRows);
  const int64_t wave = greater(gpu.multiprocessors / plan.passes, 1);
  const int64_t share = ceil_div(tiles, wave);  // of tiles, for an SM

  // Wide phases take fewer copies. Narrow ones start sooner, which counts where a step or x is
  // large, or where two teams would be done after a few steps.
  const int most_warps = gpu.hopper ? FewRowsPlan::most_warps(element_bytes, plan.octets) : 8;
  const bool is_brief = share > 1 && row_spans > 8 && share * row_spans <= 48;
  const bool is_wide =
      x_rows <= 2 && !is_brief && span_bytes < (row_spans <= most_warps ? 256 : 200);
  const int phases = ceil_div(row_spans, is_wide ? most_warps : 8);
  plan.spans = ceil_div(row_spans, phases);
  plan.pitch = pitch_for(plan.spans * span_bytes, layout.alignment);
  plan.x_pitch = (plan.spans * kSpan + 16) * element_bytes;  // the padding avoids bank conflicts
  const int stage_bytes = FewRowsPlan::kTileRows * plan.pitch;
  plan.x_rows_per_step = stage_bytes / plan.x_pitch;
  plan.copies_in_bulk =
      gpu.hopper && plan.pitch >= kLeastBulkBytes && allows_bulk_copies(weight, layout);

  plan.steps_prefetched = phases == 1 && plan.spans > 8 ? 4 : 2;
  plan.teams = lesser<int64_t>(most_warps / plan.spans, share);
  const int tile_bytes = plan.warps() * plan.summing_lanes * kSumBytes;

  // Where x comes again and again, it has stages of its own. The sums get what the ring leaves, and
  // at least a quarter.
  plan.steps_in_flight =
      is_brief ? 2 : std::clamp(kBytesInFlight / stage_bytes, 2, FewRowsPlan::kMostStages / 2);
  const int spare = phases > 1 ? ceil_div(x_rows, plan.x_rows_per_step) + 1 : 0;
  const int wanted = greater(plan.steps_in_flight + spare, plan.teams + 1);
  const int room = gpu.shared_bytes - FewRowsPlan::kBarrierBytes;
  const int reserved = lesser<int64_t>(room / 4, share * tile_bytes);
  plan.stages = std::min({wanted, FewRowsPlan::kMostStages, (room - reserved) / stage_bytes});
  plan.steps_in_flight = lesser(plan.steps_in_flight, plan.stages);
  const int most_tiles = (room - plan.stages * stage_bytes) / tile_bytes;

  plan.blocks = lesser(tiles, ceil_div(tiles, most_tiles * wave) * wave);
  plan.tiles = tiles / plan.blocks;
  plan.longer_blocks = tiles % plan.blocks;
  plan.shared_bytes = FewRowsPlan::kBarrierBytes + plan.stages * stage_bytes +
                      ceil_div<int64_t>(tiles, plan.blocks) * tile_bytes;
  return plan;
}

TilePlan plan_tiles(const Product& product, const Gpu& gpu) {
  const int spans = ceil_div<int>(product.weight.columns, kSpan);
  TilePlan best{};
  double least = std::numeric_limits<double>::infinity();
  for (int x_rows = 64; x_rows <= (gpu.hopper ? 256 : 64); x_rows *= 2) {
    TilePlan plan{.x_rows = x_rows,
                  .weight_tiles = ceil_div<int>(product.weight.rows, TilePlan::kWeightRows),
                  .x_tiles = ceil_div<int>(product.rows, x_rows)};
    for (int splits = 1; splits <= lesser(spans, 32); ++splits) {
      plan.spans_per_split = ceil_div(spans, splits);
      plan.splits = ceil_div(spans, plan.spans_per_split);
      const int64_t partial_bytes = partial_sum_bytes(product, plan);
      if (partial_bytes > kMostPartialSumBytes) break;
      const int jobs = plan.weight_tiles * plan.x_tiles * plan.splits;
      plan.blocks = lesser(jobs, gpu.multiprocessors);
      const double time =
          ceil_div(jobs, plan.blocks) *
              (kJobMicroseconds + plan.spans_per_split * span_microseconds(x_rows, gpu)) +
          (splits > 1 ? kSplitMicroseconds + 2 * partial_bytes / kBytesPerMicrosecond : 0);
      if (time >= least) continue;
      least = time;
      best = plan;
    }
  }
  return best;
}

}  // namespace opkiln::kernels::gguf
