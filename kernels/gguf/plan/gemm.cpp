// Chooses the GEMM's tile and its split of K by estimating each candidate's time.

#include <limits>

#include "kernels/gguf/plan/plan.h"
#include "kernels/gguf/plan/route.h"

namespace opkiln::kernels::gguf {
namespace {

// In microseconds on an H100.
constexpr double kJobMicroseconds = 2;
constexpr double kLaunchMicroseconds = 1;
constexpr double kSplitMicroseconds = 2.5;
constexpr double kClusterMicrosecondsPerRow = 0.033;  // of the tile
constexpr double kPartialSumTrips = 1.45;  // to memory, at its peak bandwidth; L2 keeps some
constexpr int64_t kMaxSplitKBytes = int64_t{32} << 20;

double k_tile_microseconds(int x_rows, const Gpu& gpu) {
  return gpu.wgmma ? 1.1 + 0.0065 * x_rows : 1.05 + 0.019 * x_rows;
}

double reduction_microseconds(const GemmParams& params, const GemmPlan& plan, const Gpu& gpu) {
  if (plan.splits == 1) return 0;
  if (plan.is_clustered) return kClusterMicrosecondsPerRow * plan.x_rows;
  return kSplitMicroseconds +
         kPartialSumTrips * split_k_bytes(params, plan) / gpu.bytes_per_microsecond;
}

}  // namespace

bool has_gemm_tile(int x_rows, const Gpu& gpu) {
  return gpu.wgmma ? x_rows % 48 != 0 : x_rows <= 128;
}

GemmPlan plan_gemm(const GemmParams& params, const Gpu& gpu) {
  const int k_tiles = k_tiles_of(params.weight);
  GemmPlan best{};
  double least = std::numeric_limits<double>::infinity();
  for (const int x_rows : {32, 48, 64, 96, 128, 256}) {
    if (!has_gemm_tile(x_rows, gpu)) continue;
    GemmPlan plan{.x_rows = x_rows,
                  .weight_tiles = ceil_div<int>(params.weight.rows, GemmPlan::kWeightRows),
                  .x_tiles = ceil_div<int>(params.rows, x_rows)};
    for (int splits = 1; splits <= min(k_tiles, 32); ++splits) {
      plan.k_tiles_per_split = ceil_div(k_tiles, splits);
      plan.splits = ceil_div(k_tiles, plan.k_tiles_per_split);
      const int64_t tiles = int64_t{plan.weight_tiles} * plan.x_tiles;
      plan.is_clustered = plan.splits < std::ssize(gpu.resident_clusters) &&
                          tiles <= gpu.resident_clusters[plan.splits];
      if (split_k_bytes(params, plan) > kMaxSplitKBytes) break;
      const int jobs = tiles * plan.splits;
      plan.blocks = min(jobs, gpu.sms);
      const double time =
          ceil_div(jobs, plan.blocks) *
              (kJobMicroseconds + plan.k_tiles_per_split * k_tile_microseconds(x_rows, gpu)) +
          reduction_microseconds(params, plan, gpu);
      if (time >= least) continue;
      least = time;
      best = plan;
      best.microseconds = time;
    }
  }
  return best;
}

int64_t rows_before_last_wave(const GemmParams& params, const Gpu& gpu) {
  const int64_t wave = int64_t{gpu.sms} * GemmPlan::kWeightRows;
  const int64_t before = (params.weight.rows - 1) / wave * wave;
  if (before == 0) return 0;
  const auto time = [&](int64_t rows) {
    return plan_gemm(rows_of(params, 0, rows), gpu).microseconds;
  };
  const double apart = time(before) + kLaunchMicroseconds + time(params.weight.rows - before);
  return apart < time(params.weight.rows) ? before : 0;
}

GemmParams rows_of(GemmParams params, int64_t first, int64_t count) {
  const int64_t bytes = first * size_of(params.dtype);
  params.weight.data += first * params.weight.row_stride;
  params.weight.rows = count;
  if (params.bias != nullptr) params.bias = static_cast<const char*>(params.bias) + bytes;
  if (params.scale != nullptr) params.scale += first;
  params.out = static_cast<char*>(params.out) + (params.is_gated ? bytes / 2 : bytes);
  return params;
}

}  // namespace opkiln::kernels::gguf
