#include "kernels/gguf/plan/plan.h"

#include <limits>

namespace opkiln::kernels::gguf {
namespace {

// Past these sizes the kernels' 32-bit counters would overflow.
constexpr int64_t kMostColumns = int64_t{1} << 28;
constexpr int64_t kMostWeightRows = int64_t{1} << 30;

// In microseconds on an H100.
constexpr double kJobMicroseconds = 2;
constexpr double kLaunchMicroseconds = 1;
constexpr double kSplitMicroseconds = 2.5;
constexpr double kBytesPerMicrosecond = 3e6;
constexpr int64_t kMostPartialSumBytes = int64_t{32} << 20;

double span_microseconds(int x_rows, const Gpu& gpu) {
  return gpu.hopper ? 1.1 + 0.0065 * x_rows : 0.8 + 0.026 * x_rows;
}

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
  // The portable ring has few stages if spans are large, or if many sums take its room. And without
  // clusters, a deep weight of few tiles leaves SMs idle or gives each too little between phases.
  const int64_t share = ceil_div<int64_t>(tiles, gpu.multiprocessors);
  const bool is_cramped =
      span_bytes_of(layout_of(product.weight.type)) > 200 && (spans > 8 || share > 16);
  const bool idles = spans > 16 && (share == 1 || 10 * tiles < 7 * share * gpu.multiprocessors);
  if (is_cramped && idles) return product.rows <= 6;
  if (is_cramped || idles) return product.rows <= 8;
  return product.rows <= 12 ||
         (spans <= 32 && plan_few_rows(product, gpu).blocks <= gpu.multiprocessors);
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

TilePlan plan_tiles(const Product& product, const Gpu& gpu) {
  const int spans = spans_of(product.weight);
  TilePlan best{};
  double least = std::numeric_limits<double>::infinity();
  for (const int x_rows : {32, 48, 64, 96, 128, 256}) {
    if (gpu.hopper ? x_rows % 48 == 0 : x_rows > 96) continue;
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
