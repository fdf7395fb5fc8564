#include "kernels/gguf/plan.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "kernels/core/tune.h"

namespace opkiln::kernels::gguf {
namespace {

// Past these sizes the kernels' 32-bit counters would overflow.
constexpr int64_t kMostColumns = int64_t{1} << 28;
constexpr int64_t kMostWeightRows = int64_t{1} << 30;

// Fewer leave memory idle. With more, some SMs starve the others, and the last one ends later.
constexpr int kBytesInFlight = 56 * 1024;
// A bulk copy takes about 40 ns to start, however short it is.
constexpr int kLeastBulkBytes = 768;
constexpr int kSumBytes = 128;  // of one warp, tile and pair of rows of x

// In microseconds on an H100.
constexpr double kJobMicroseconds = 2;
constexpr double kLaunchMicroseconds = 1;
constexpr double kSplitMicroseconds = 2.5;
constexpr double kBytesPerMicrosecond = 3e6;
constexpr int64_t kMostPartialSumBytes = int64_t{32} << 20;

double span_microseconds(int x_rows, const Gpu& gpu) {
  return gpu.hopper ? 1.1 + 0.0065 * x_rows : 0.6 + 0.031 * x_rows;
}

// Bulk copies widen each row to multiples of 16 bytes, and cannot fill up a span with zeros.
bool allows_bulk_copies(const Weight& weight, const Layout& layout) {
  const int64_t bytes = (weight.rows - 1) * weight.row_stride +
                        weight.columns / layout.block_values * layout.block_bytes;
  return weight.columns % kSpan == 0 &&
         (reinterpret_cast<uintptr_t>(weight.data) + bytes) % 16 == 0;
}

int64_t tiles_of(const Weight& weight) {
  return ceil_div<int64_t>(weight.rows, FewRowsPlan::kTileRows);
}
int spans_of(const Weight& weight) { return ceil_div<int>(weight.columns, kSpan); }
int span_bytes_of(const Layout& layout) { return kSpan / layout.block_values * layout.block_bytes; }

// For 16-bit x and a quantized weight. Each limit is where tiles measure faster on an H100.
bool has_few_rows(const Product& product, const Gpu& gpu) {
  const int64_t tiles = tiles_of(product.weight);
  const int spans = spans_of(product.weight);
  if (product.rows > 16) {
    // A small weight has SMs to spare for further passes.
    const int64_t blocks = tiles * ceil_div<int64_t>(product.rows, 16);
    return blocks <= 2 * gpu.multiprocessors && spans <= (gpu.hopper ? 16 : 8) &&
           product.rows <= 128;
  }
  if (gpu.hopper) return true;
  // Large spans leave the portable ring too few stages. And without clusters, a deep weight of few
  // tiles leaves SMs idle.
  const bool is_cramped = spans > 8 && span_bytes_of(layout_of(product.weight.type)) > 200;
  const bool idles = spans > 16 && 10 * tiles < 7 * round_up<int64_t>(tiles, gpu.multiprocessors);
  return product.rows <= 16 / ((is_cramped ? 2 : 1) * (idles ? 2 : 1));
}

// Splitting the depth halves what a block reads of x. With many tiles x counts for little, and
// twice the sums would crowd the ring.
int splits_for(int64_t tiles, int spans, int passes, const Gpu& gpu) {
  const int64_t share = ceil_div<int64_t>(tiles * passes, gpu.multiprocessors);
  const bool costs_a_wave = passes > 1 && 2 * tiles * passes > gpu.multiprocessors;
  return gpu.hopper && spans >= tune("DEEP", 12) && share <= tune("SHARE", 8) && !costs_a_wave ? 2
                                                                                               : 1;
}

// The work of one of `multiprocessors`, in bytes for each span.
int64_t load_of(const Weight& weight, int multiprocessors, int splits) {
  return ceil_div<int64_t>(tiles_of(weight), multiprocessors / splits) *
         span_bytes_of(layout_of(weight.type));
}

// What follows from x alone.
FewRowsPlan plan_passes(const Product& product) {
  FewRowsPlan plan{};
  plan.octets = size_of(product.dtype) == 2 && product.rows > 8 ? 2 : 1;
  plan.passes = ceil_div<int>(product.rows, 8 * plan.octets);
  plan.pairs = ceil_div(lesser<int>(product.rows, 8 * plan.octets), 2);
  plan.pairs_log2 = std::bit_width<unsigned>(plan.pairs - 1);
  return plan;
}

// `gpu` has the multiprocessors that this product gets.
FewRowsPlan plan_blocks(const Product& product, const Gpu& gpu, int splits) {
  const Weight& weight = product.weight;
  const Layout& layout = layout_of(weight.type);
  const int element_bytes = size_of(product.dtype);
  const int span_bytes = span_bytes_of(layout);

  FewRowsPlan plan = plan_passes(product);
  const int x_rows = lesser<int>(product.rows, 8 * plan.octets);
  const int64_t tiles = tiles_of(weight);
  const int row_spans = ceil_div(spans_of(weight), splits);
  plan.splits = splits;
  plan.split_columns = row_spans * kSpan;
  const int64_t wave = greater(gpu.multiprocessors / (plan.passes * splits), 1);
  const int64_t share = ceil_div(tiles, wave);  // of tiles, for an SM

  // Wide phases take fewer copies. Narrow ones start sooner, which counts where a step or x is
  // large, or where two teams would be done after a few steps.
  const bool may_copy_in_bulk = gpu.hopper && allows_bulk_copies(weight, layout);
  const int bulk_warps = FewRowsPlan::most_warps(element_bytes, plan.octets, true);
  const bool needs_more_warps = may_copy_in_bulk && bulk_warps < 16 && row_spans > 8 &&
                                row_spans <= bulk_warps && span_bytes < 256 &&
                                row_spans * span_bytes >= kLeastBulkBytes;
  const int most_warps = needs_more_warps ? bulk_warps
                         : gpu.hopper ? FewRowsPlan::most_warps(element_bytes, plan.octets, false)
                                      : 8;
  const bool is_brief =
      share > 1 && row_spans > 8 && share * row_spans <= 48 && (gpu.hopper || x_rows <= 2);
  const bool is_one_phase = row_spans <= most_warps && span_bytes < 256;
  const bool is_wide =
      x_rows <= 2 ? !is_brief && (is_one_phase || span_bytes < 200) : is_one_phase && share > 8;
  const int phases = ceil_div(
      row_spans, lesser(most_warps, tune("SPANS", is_wide || needs_more_warps ? most_warps : 8)));
  plan.spans = ceil_div(row_spans, phases);
  plan.pitch = pitch_for(plan.spans * span_bytes, layout.alignment);
  plan.x_pitch = (plan.spans * kSpan + 16) * element_bytes;  // the padding avoids bank conflicts
  const int stage_bytes = FewRowsPlan::kTileRows * plan.pitch;
  plan.x_rows_per_step = stage_bytes / plan.x_pitch;
  plan.copies_in_bulk = may_copy_in_bulk && plan.pitch >= kLeastBulkBytes;

  plan.steps_prefetched = splits == 1 && share > 4 ? tune("PRE1", 3) : tune("PRE2", 2);
  // Half a warp stores each pair of rows of x.
  const int least_teams = ceil_div(1 << plan.pairs_log2, 2 * plan.spans);
  plan.teams = greater<int>(lesser<int64_t>(most_warps / plan.spans, share), least_teams);
  plan.tiles_at_once = 2 * plan.warps() >> plan.pairs_log2;
  const int tile_bytes = plan.warps() * plan.pairs * kSumBytes;

  // Where x comes again and again, it has stages of its own. The ring gives up all but two stages
  // if the sums of one wave then fit, and otherwise a quarter of the room.
  plan.steps_in_flight = tune(
      "FLIGHT",
      is_brief ? 2 : std::clamp(kBytesInFlight / stage_bytes, 2, FewRowsPlan::kMostStages / 2));
  const int spare = phases > 1 ? ceil_div(x_rows, plan.x_rows_per_step) + 1 : 0;
  const int wanted = greater(plan.steps_in_flight + spare + tune("EXTRA", 0), plan.teams + 1);
  const int room = gpu.shared_bytes - FewRowsPlan::kFixedBytes;
  const bool fits_one_wave = share * tile_bytes + 2 * stage_bytes <= room;
  const int reserved = lesser<int64_t>(fits_one_wave ? room : room / 4, share * tile_bytes);
  plan.stages = std::min({wanted, FewRowsPlan::kMostStages, (room - reserved) / stage_bytes});
  plan.steps_in_flight = lesser(plan.steps_in_flight, plan.stages);
  const int most_tiles = (room - plan.stages * stage_bytes) / tile_bytes;

  plan.blocks = lesser(tiles, ceil_div(tiles, most_tiles * wave) * wave);
  plan.tiles = tiles / plan.blocks;
  plan.longer_blocks = tiles % plan.blocks;
  plan.shared_bytes = FewRowsPlan::kFixedBytes + plan.stages * stage_bytes +
                      ceil_div<int64_t>(tiles, plan.blocks) * tile_bytes;
  return plan;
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
  if (is_quantized && has_few_rows(product, gpu)) return Route::kFewRows;
  const int most_rows = !gpu.hopper ? 128 : is_quantized ? 3072 : 512;
  // Copies of x move 16 bytes at a time.
  return weight.columns % 8 == 0 && product.rows <= most_rows ? Route::kTiles : Route::kDense;
}

FewRowsPlan plan_few_rows(const Product& product, const Gpu& gpu) {
  const Weight& weight = product.weight;
  return plan_blocks(
      product, gpu,
      splits_for(tiles_of(weight), spans_of(weight), plan_passes(product).passes, gpu));
}

PairPlan plan_pair(const ProductPair& pair, const Gpu& gpu) {
  const Weight& first = pair.first.weight;
  const Weight& second = pair.second.weight;
  const int splits = splits_for(tiles_of(first) + tiles_of(second), spans_of(first), 1, gpu);
  // The second product gets the fewest multiprocessors with which the slower one is quickest.
  const auto slower = [&](int count) {
    return greater(load_of(first, gpu.multiprocessors - count, splits),
                   load_of(second, count, splits));
  };
  int best = splits;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int count = splits; count + splits <= gpu.multiprocessors; count += splits) {
    if (const int64_t load = slower(count); load < least) least = load, best = count;
  }
  best = tune("SECOND", best);
  const auto with = [&](int count) { return Gpu{count, gpu.shared_bytes, gpu.hopper}; };
  return {plan_blocks(pair.first, with(gpu.multiprocessors - best), splits),
          plan_blocks(pair.second, with(best), splits)};
}

TilePlan plan_tiles(const Product& product, const Gpu& gpu) {
  const int spans = ceil_div<int>(product.weight.columns, kSpan);
  TilePlan best{};
  double least = std::numeric_limits<double>::infinity();
  for (const int x_rows : {32, 64, 96, 128, 256}) {
    if (gpu.hopper ? x_rows == 96 : x_rows != 64 && x_rows != 96) continue;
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
      best.microseconds = time;
    }
  }
  return best;
}

int64_t rows_before_last_wave(const Product& product, const Gpu& gpu) {
  const int64_t wave = int64_t{gpu.multiprocessors} * TilePlan::kWeightRows;
  const int64_t before = (product.weight.rows - 1) / wave * wave;
  if (before == 0) return 0;
  const auto time = [&](int64_t rows) {
    return plan_tiles(rows_of(product, 0, rows), gpu).microseconds;
  };
  const double apart = time(before) + kLaunchMicroseconds + time(product.weight.rows - before);
  return apart < time(product.weight.rows) ? before : 0;
}

Product rows_of(Product product, int64_t first, int64_t count) {
  const int64_t bytes = first * size_of(product.dtype);
  product.weight.data += first * product.weight.row_stride;
  product.weight.rows = count;
  if (product.bias != nullptr) product.bias = static_cast<const char*>(product.bias) + bytes;
  product.out = static_cast<char*>(product.out) + (product.is_gated ? bytes / 2 : bytes);
  return product;
}

}  // namespace opkiln::kernels::gguf
