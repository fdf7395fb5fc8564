#include <cstddef>

#include "kernels/matmul/launchers.h"

namespace opkiln::kernels::matmul {
namespace {

#if OPKILN_WITH_WGMMA
void multiply_parts(const Params& params, const Plan& plan, Suspects* suspects, const Gpu& gpu,
                    Stream stream) {
  std::byte* a_panels = static_cast<std::byte*>(params.workspace);
  std::byte* b_panels = a_panels + plan.a_panel_bytes;
  const Shape& whole = params.shape;
  const Shape& most = plan.panels.part;
  for (int64_t batch = 0; batch < whole.batch; batch += most.batch) {
    for (int64_t m = 0; m < whole.m; m += most.m) {
      for (int64_t n = 0; n < whole.n; n += most.n) {
        for (int64_t k = 0; k < whole.k; k += most.k) {
          const Part part{{batch, m, n, k},
                          {min(most.batch, whole.batch - batch), min(most.m, whole.m - m),
                           min(most.n, whole.n - n), min(most.k, whole.k - k)}};
          launch_packing(params, part, a_panels, b_panels, stream);
          launch_panels(params, part, plan.panels.splits, a_panels, b_panels, suspects, gpu,
                        stream);
        }
      }
    }
  }
}
#endif

}  // namespace

bool prefers_cublas(const Params& params) {
  return size_of(params.dtype) == 2 && !params.is_plain && !beats_cublas(params, current_gpu());
}

int64_t cuda_workspace_bytes(const Params& params) {
  return plan_for(params, current_gpu()).workspace_bytes();
}

void run_cuda(const Params& params, Stream stream) {
  const Gpu gpu = current_gpu();
  const Plan plan = plan_for(params, gpu);
  if (plan.route == Route::kPlain) return launch_plain(params, stream);

  const int64_t splits =
      plan.route == Route::kTiled ? plan.tiled.splits(params.shape) : plan.panels.splits;
  std::byte* partial_sums =
      static_cast<std::byte*>(params.workspace) + plan.a_panel_bytes + plan.b_panel_bytes;
  Params split = params;
  if (splits > 1) split.out = partial_sums;
  auto* suspects = reinterpret_cast<Suspects*>(partial_sums + plan.partial_sum_bytes);

  if (plan.route == Route::kTiled) launch_tiled(split, plan.tiled, stream);
#if OPKILN_WITH_WGMMA
  if (plan.route == Route::kPanels) multiply_parts(split, plan, suspects, gpu, stream);
#endif
  if (splits > 1) {
    launch_split_k_reduce(static_cast<float*>(params.out), static_cast<const float*>(split.out),
                          params.shape.batch * params.shape.m * params.shape.n, splits, gpu,
                          stream);
  }
  if (plan.suspect_bytes > 0) launch_repair(params, suspects, splits, stream);
}

}  // namespace opkiln::kernels::matmul
