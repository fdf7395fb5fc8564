// Each limit on the rows of x is where the next route measures faster, on an H100 for CUDA.

#include "kernels/gguf/plan/route.h"

#include <algorithm>

#include "kernels/cpu/tier.h"
#include "kernels/gguf/plan/one_row.h"
#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {
namespace {

// Past these sizes the kernels' 32-bit counters would overflow.
constexpr int64_t kMaxColumns = int64_t{1} << 28;
constexpr int64_t kMaxWeightRows = int64_t{1} << 30;

// The stored bytes are already the matrix that cuBLAS wants.
bool suits_cublas(const GemmParams& params) {
  const Weight& weight = params.weight;
  return layout_of(weight.type).dtype == params.dtype && params.scale == nullptr &&
         (reinterpret_cast<uintptr_t>(weight.data) | weight.row_stride) % 16 == 0;
}

bool is_countable(const Weight& weight) {
  return weight.columns <= kMaxColumns && weight.rows <= kMaxWeightRows;
}

// Whether the GEMV can take it at all, for 16-bit x.
bool allows_gemv(const Weight& weight) { return is_countable(weight) && weight.columns % 32 == 0; }

// For 16-bit x.
bool suits_gemv(const GemmParams& params, const Gpu& gpu) {
  if (!allows_gemv(params.weight)) return false;
  const int64_t tiles = tiles_of(params.weight);
  const int k_tiles = k_tiles_of(params.weight);
  if (params.rows > 16) {
    // A small weight has SMs to spare for further passes. But clusters split the GEMM's K cheaply.
    const int64_t blocks = tiles * ceil_div<int64_t>(params.rows, 16);
    return !gpu.has_clusters() && blocks <= 2 * gpu.sms &&
           k_tiles <= (holds_wide_phases(gpu) ? 16 : 8) && params.rows <= 128;
  }
  // With little shared memory, the pipeline has few stages if K tiles are large, or if many
  // accumulators take its room. And without clusters to split K, a weight of long rows and few
  // tiles leaves SMs idle, or gives each too little between phases.
  const int64_t share = ceil_div<int64_t>(tiles, gpu.sms);
  const bool is_cramped = !holds_wide_phases(gpu) &&
                          k_tile_bytes_of(layout_of(params.weight.type)) > 200 &&
                          (k_tiles > 8 || share > 16);
  const bool idles =
      !gpu.has_clusters() && k_tiles > 16 && (share == 1 || 10 * tiles < 7 * share * gpu.sms);
  if (is_cramped && idles) return params.rows <= 6;
  if (is_cramped || idles) return params.rows <= 8;
  return holds_wide_phases(gpu) || params.rows <= 12 ||
         (k_tiles <= 32 && plan_gemv(params, gpu).blocks <= gpu.sms);
}

// The dense route pays for writing the whole weight, where the GEMM on mma.sync pays in its SMs for
// each row. On an H100 it wins at 128 rows and loses at 256. Other cards' limits are estimates.
int max_mma_rows(const Gpu& gpu) {
  constexpr double kH100BytesPerSm = 25.4e3;  // in a microsecond
  const double slowness = kH100BytesPerSm * gpu.sms / gpu.bytes_per_microsecond;
  return 64 * std::clamp(static_cast<int>(2 * slowness), 2, 8);
}

}  // namespace

// The baseline has no GEMM, and there BLAS soon makes up for dequantizing the whole weight.
Route cpu_route(const GemmParams& params) {
  const bool is_quicker = cpu::best_tier() != cpu::Tier::kBaseline || params.rows <= 48;
  return params.dtype == DType::kFloat32 && is_quicker ? Route::kGemv : Route::kDense;
}

Route cuda_route(const GemmParams& params, const Gpu& gpu) {
  const Weight& weight = params.weight;
  if (!is_countable(weight) || params.dtype == DType::kFloat64 || suits_cublas(params))
    return Route::kDense;
  const bool is_quantized = layout_of(weight.type).is_quantized();
  if (params.dtype == DType::kFloat32)
    return is_quantized && params.rows <= 192 ? Route::kGemv : Route::kDense;
  if (suits_gemv(params, gpu)) return Route::kGemv;
  const int max_rows = !gpu.wgmma                                  ? max_mma_rows(gpu)
                       : !is_quantized                             ? 512
                       : layout_of(weight.type).codebook_bytes > 0 ? 768
                                                                   : 3072;
  // Copies of x move 16 bytes at a time.
  return weight.columns % 8 == 0 && params.rows <= max_rows ? Route::kGemm : Route::kDense;
}

// In float16, x times the norm's weight could overflow before it is scaled.
bool fuses_norm(const GemmParams& params, const Gpu& gpu) {
  return params.dtype == DType::kBFloat16 && suits_gemv(params, gpu);
}

bool fuses_residual(const GemmParams& params, const Gpu& gpu) {
  return params.route == Route::kGemv && plan_one_row({&params, 1}, gpu).blocks > 0;
}

// Whichever route would suit a small part alone, here it costs only the SMs that it takes.
bool shares_launch(const MultiGemvParams& params, const Gpu& gpu) {
  const std::span<const GemmParams> parts = params.parts;
  const auto largest = std::max_element(
      parts.begin(), parts.end(), [](auto& a, auto& b) { return a.weight.rows < b.weight.rows; });
  return parts.size() > 1 && parts.size() <= MultiGemvParams::kMaxParts && largest->rows <= 16 &&
         gpu.sms >= 2 * std::ssize(parts) && fuses_norm(*largest, gpu);
}

}  // namespace opkiln::kernels::gguf
