#include "kernels/gguf/plan/plan.h"

#include <limits>

namespace opkiln::kernels::gguf {
namespace {

// Past these sizes the kernels' 32-bit counters would overflow.
constexpr int64_t kMaxColumns = int64_t{1} << 28;
constexpr int64_t kMaxWeightRows = int64_t{1} << 30;

// In microseconds on an H100.
constexpr double kJobMicroseconds = 2;
constexpr double kLaunchMicroseconds = 1;
constexpr double kSplitMicroseconds = 2.5;
constexpr double kBytesPerMicrosecond = 3e6;
constexpr int64_t kMaxSplitKBytes = int64_t{32} << 20;

double k_tile_microseconds(int x_rows, const Gpu& gpu) {
  return gpu.hopper ? 1.1 + 0.0065 * x_rows : 0.8 + 0.026 * x_rows;
}

// For 16-bit x and a quantized weight. Each limit is where tiles measure faster on an H100.
bool suits_gemv(const GemmParams& product, const Gpu& gpu) {
  const int64_t tiles = tiles_of(product.weight);
  const int k_tiles = k_tiles_of(product.weight);
  if (product.rows > 16) {
    // A small weight has SMs to spare for further passes.
    const int64_t blocks = tiles * ceil_div<int64_t>(product.rows, 16);
    return blocks <= 2 * gpu.sms && k_tiles <= (gpu.hopper ? 16 : 8) && product.rows <= 128;
  }
  if (gpu.hopper) return true;
  // The portable pipeline has few stages if K tiles are large, or if many sums take its room. And
  // without clusters, a deep weight of few tiles leaves SMs idle or gives each too little between
  // phases.
  const int64_t share = ceil_div<int64_t>(tiles, gpu.sms);
  const bool is_cramped =
      k_tile_bytes_of(layout_of(product.weight.type)) > 200 && (k_tiles > 8 || share > 16);
  const bool idles = k_tiles > 16 && (share == 1 || 10 * tiles < 7 * share * gpu.sms);
  if (is_cramped && idles) return product.rows <= 6;
  if (is_cramped || idles) return product.rows <= 8;
  return product.rows <= 12 || (k_tiles <= 32 && plan_gemv(product, gpu).blocks <= gpu.sms);
}

}  // namespace

Route route_for(const GemmParams& product, const Gpu& gpu) {
  const Weight& weight = product.weight;
  if (weight.columns > kMaxColumns || weight.rows > kMaxWeightRows ||
      product.dtype == DType::kFloat64)
    return Route::kDense;
  // Each limit on the rows of x is where the next route measures faster on an H100.
  const bool is_quantized = !layout_of(weight.type).dtype.has_value();
  if (product.dtype == DType::kFloat32)
    return is_quantized && product.rows <= 192 ? Route::kGemv : Route::kDense;
  if (is_quantized && suits_gemv(product, gpu)) return Route::kGemv;
  const int max_rows = !gpu.hopper ? 128 : is_quantized ? 3072 : 512;
  // Copies of x move 16 bytes at a time.
  return weight.columns % 8 == 0 && product.rows <= max_rows ? Route::kTiles : Route::kDense;
}

GemmPlan plan_gemm(const GemmParams& product, const Gpu& gpu) {
  const int k_tiles = k_tiles_of(product.weight);
  GemmPlan best{};
  double least = std::numeric_limits<double>::infinity();
  for (const int x_rows : {32, 48, 64, 96, 128, 256}) {
    if (gpu.hopper ? x_rows % 48 == 0 : x_rows > 96) continue;
    GemmPlan plan{.x_rows = x_rows,
                  .weight_tiles = ceil_div<int>(product.weight.rows, GemmPlan::kWeightRows),
                  .x_tiles = ceil_div<int>(product.rows, x_rows)};
    for (int splits = 1; splits <= min(k_tiles, 32); ++splits) {
      plan.k_tiles_per_split = ceil_div(k_tiles, splits);
      plan.splits = ceil_div(k_tiles, plan.k_tiles_per_split);
      const int64_t partial_bytes = split_k_bytes(product, plan);
      if (partial_bytes > kMaxSplitKBytes) break;
      const int jobs = plan.weight_tiles * plan.x_tiles * plan.splits;
      plan.blocks = min(jobs, gpu.sms);
      const double time =
          ceil_div(jobs, plan.blocks) *
              (kJobMicroseconds + plan.k_tiles_per_split * k_tile_microseconds(x_rows, gpu)) +
          (splits > 1 ? kSplitMicroseconds + 2 * partial_bytes / kBytesPerMicrosecond : 0);
      if (time >= least) continue;
      least = time;
      best = plan;
      best.microseconds = time;
    }
  }
  return best;
}

int64_t rows_before_last_wave(const GemmParams& product, const Gpu& gpu) {
  const int64_t wave = int64_t{gpu.sms} * GemmPlan::kWeightRows;
  const int64_t before = (product.weight.rows - 1) / wave * wave;
  if (before == 0) return 0;
  const auto time = [&](int64_t rows) {
    return plan_gemm(rows_of(product, 0, rows), gpu).microseconds;
  };
  const double apart = time(before) + kLaunchMicroseconds + time(product.weight.rows - before);
  return apart < time(product.weight.rows) ? before : 0;
}

GemmParams rows_of(GemmParams product, int64_t first, int64_t count) {
  const int64_t bytes = first * size_of(product.dtype);
  product.weight.data += first * product.weight.row_stride;
  product.weight.rows = count;
  if (product.bias != nullptr) product.bias = static_cast<const char*>(product.bias) + bytes;
  product.out = static_cast<char*>(product.out) + (product.is_gated ? bytes / 2 : bytes);
  return product;
}

}  // namespace opkiln::kernels::gguf
