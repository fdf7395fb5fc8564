#include <stdexcept>
#include <string>
#include <utility>

#include "kernels/gguf/cuda/built_formats.h"
#include "kernels/gguf/cuda/experts/launchers.h"
#include "kernels/gguf/cuda/launchers.h"
#include "kernels/gguf/cuda/transposed/launchers.h"
#include "kernels/gguf/plan/one_row.h"

namespace opkiln::kernels::gguf {
namespace {

void check_is_built(int type) {
  if (BuiltFormats::has(type)) return;
  throw std::runtime_error(std::string("opkiln: this build has no CUDA kernels for ") +
                           layout_of(type).name + ", which OPKILN_GGUF_FORMATS left out");
}

template <class Body>
void for_each_launch(const GemmParams& params, const Gpu& gpu, Body body) {
  const int64_t before = rows_before_last_wave(params, gpu);
  for (const GemmParams& part :
       {rows_of(params, 0, before), rows_of(params, before, params.weight.rows - before)}) {
    if (part.weight.rows > 0) body(part, plan_gemm(part, gpu));
  }
}

void launch_gemm(const GemmParams& params, const GemmPlan& plan, const Gpu& gpu, Stream stream) {
  BuiltFormats::dispatch(params.weight.type, [&]<class Format>() {
    if constexpr (OPKILN_WITH_WGMMA) {
      if (gpu.wgmma) return launch_wgmma_gemm<Format>(params, plan, gpu, stream);
    }
    launch_mma_gemm<Format>(params, plan, gpu, stream);
  });
}

// A launch for each size of group. With PDL each takes up the SMs that the one before leaves.
void run_grouped_gemm(const ExpertParams& p, const Gpu& gpu, Stream stream) {
  const ExpertWeight& weight = p.routed;
  GemmParams params{.weight = {weight.type, weight.first.data, int64_t{p.rows} << p.is_gated,
                               p.columns, weight.row_stride},
                    .dtype = p.dtype,
                    .route = Route::kGemm,
                    .is_gated = p.is_gated,
                    .x = p.x,
                    .rows = p.pairs,
                    .x_stride = p.columns,
                    .bias = weight.first.bias,
                    .out = p.out,
                    .out_stride = p.rows,
                    .scale = weight.first.scale,
                    .gate = p.gate,
                    .groups = {.experts = p.experts,
                               .expert_stride = weight.expert_stride,
                               .has_two_tensors = p.is_gated,
                               .up_offset = p.is_gated ? weight.up.data - weight.first.data : 0,
                               .up_bias = weight.up.bias,
                               .up_scale = weight.up.scale}};
  GemmPlan plan{.weight_tiles = ceil_div<int>(params.weight.rows, GemmPlan::kWeightRows),
                .splits = 1,
                .k_tiles_per_split = k_tiles_of(params.weight)};
  plan.blocks = min<int64_t>(gpu.sms, int64_t{plan.weight_tiles} * p.groups.capacity);
  for (int list = 0; list < p.groups.sizes.lists; ++list) {
    plan.x_rows = p.groups.sizes.rows[list];
    params.groups.list = p.groups.lists + int64_t{list} * p.groups.capacity;
    params.groups.count = p.groups.counts + list;
    params.groups.follows_sibling = list > 0;
    launch_gemm(params, plan, gpu, stream);
  }
}

void run_grouped_transposed(const ExpertParams& p, const Gpu& /*gpu*/, Stream stream) {
  const ExpertWeight& weight = p.routed;
  run_cuda(TransposedParams{.weight = {weight.type, weight.first.data, p.rows, p.columns,
                                       weight.row_stride},
                            .dtype = p.dtype,
                            .grad = p.x,
                            .rows = p.pairs,
                            .out = p.out,
                            .scale = weight.first.scale,
                            .groups = p.groups,
                            .experts = p.experts,
                            .expert_stride = weight.expert_stride},
           stream);
}

// A transposed product as the split-K reduction sees it.
std::pair<GemmParams, GemmPlan> reduction_of(const TransposedParams& p,
                                             const TransposedPlan& plan) {
  return {{.weight = {.rows = p.weight.columns},
           .dtype = p.dtype,
           .rows = p.rows,
           .out = p.out,
           .out_stride = p.weight.columns,
           .workspace = p.workspace},
          {.weight_tiles = plan.column_tiles * (kTileK / GemmPlan::kWeightRows),
           .splits = plan.splits}};
}

// Returns false, with nothing done, if the plan has no blocks.
bool try_one_row(const OneRowPlan& plan, DType dtype, const Gpu& gpu, Stream stream) {
  if (plan.blocks == 0) return false;
  using enum DType;
  (dtype == kFloat16 ? launch_one_row<kFloat16> : launch_one_row<kBFloat16>)(plan, gpu, stream);
  return true;
}

void run_one_token(const ExpertParams& params, const Gpu& gpu, Stream stream) {
  if (!try_one_row(plan_one_row(params, gpu), params.dtype, gpu, stream))
    throw std::logic_error("opkiln: these experts have no plan for one token");
}

ExpertLauncher* launcher_for(const ExpertParams& params) {
  using enum DType;
  const bool is_half = params.dtype == kFloat16;
  switch (params.route) {
    case ExpertRoute::kOneToken:
      return run_one_token;
    case ExpertRoute::kGemv:
      if (params.groups.sizes.rows[0] == 8)
        return is_half ? launch_grouped_gemv<kFloat16, 8> : launch_grouped_gemv<kBFloat16, 8>;
      return is_half ? launch_grouped_gemv<kFloat16, 16> : launch_grouped_gemv<kBFloat16, 16>;
    case ExpertRoute::kGemm:
      return run_grouped_gemm;
    case ExpertRoute::kTransposed:
      return run_grouped_transposed;
    default:
      return launch_plain_experts;
  }
}

}  // namespace

int64_t cuda_workspace_bytes(const GemmParams& params) {
  if (params.route != Route::kGemm) return 0;
  int64_t bytes = 0;
  for_each_launch(params, current_gpu(), [&](const GemmParams& part, const GemmPlan& plan) {
    bytes = max(bytes, split_k_bytes(part, plan));
  });
  return bytes;
}

void run_cuda(const GemmParams& params, Stream stream) {
  const Gpu gpu = current_gpu();
  check_is_built(params.weight.type);
  if (params.route == Route::kGemm) {
    return for_each_launch(params, gpu, [&](const GemmParams& part, const GemmPlan& plan) {
      launch_gemm(part, plan, gpu, stream);
      if (plan.splits > 1 && !plan.is_clustered) launch_split_k_reduce(part, plan, gpu, stream);
    });
  }
  if (try_one_row(plan_one_row({&params, 1}, gpu), params.dtype, gpu, stream)) return;
  BuiltFormats::dispatch(params.weight.type, [&]<class Format>() {
    launch_gemv<Format>(params, plan_gemv(params, gpu), gpu, stream);
  });
}

void run_cuda(const ExpertParams& params, Stream stream) {
  check_is_built(params.routed.type);
  if (params.shared.is_given()) check_is_built(params.shared.type);
  launcher_for(params)(params, current_gpu(), stream);
}

int64_t cuda_workspace_bytes(const TransposedParams& params) {
  const auto [sums, plan] = reduction_of(params, plan_transposed(params, current_gpu()));
  return split_k_bytes(sums, plan);
}

void run_cuda(const TransposedParams& params, Stream stream) {
  check_is_built(params.weight.type);
  const Gpu gpu = current_gpu();
  const TransposedPlan plan = plan_transposed(params, gpu);
  TransposedLauncher* launch = launch_mma_transposed;
#if OPKILN_WITH_WGMMA
  if (gpu.wgmma) launch = launch_wgmma_transposed;
#endif
  launch(params, plan, gpu, stream);
  if (const auto [sums, reduction] = reduction_of(params, plan); plan.splits > 1)
    launch_split_k_reduce(sums, reduction, gpu, stream);
}

void run_cuda(const MultiGemvParams& params, Stream stream) {
  for (const GemmParams& part : params.parts) check_is_built(part.weight.type);
  const Gpu gpu = current_gpu();
  if (try_one_row(plan_one_row(params.parts, gpu), params.parts[0].dtype, gpu, stream)) return;
  const MultiGemvPlan plans = plan_multi_gemv(params, gpu);
  dispatch_x_rows<2>(plans[0],
                     [&]<int kXRows>() { launch_multi_gemv<kXRows>(params, plans, gpu, stream); });
}

}  // namespace opkiln::kernels::gguf
