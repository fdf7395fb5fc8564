#include <optional>

#include "kernels/core/gpu.h"
#include "kernels/sampling/launchers.h"

namespace opkiln::kernels::sampling {
namespace {

int64_t row_bytes_of(const Params& params) {
  const int64_t element_bytes = size_of(params.dtype);
  const bool rows_are_aligned = reinterpret_cast<uintptr_t>(params.scores) % 16 == 0 &&
                                params.row_stride * element_bytes % 16 == 0;
  return params.vocabulary * element_bytes + (rows_are_aligned ? 0 : 15);
}

std::optional<Plan> cluster_plan_for([[maybe_unused]] const Params& params) {
#if OPKILN_WITH_HOPPER
  if (const Gpu gpu = current_gpu(); gpu.hopper) {
    return plan_cluster(gpu, largest_cluster(gpu), params.batch, row_bytes_of(params),
                        params.filtered == nullptr);
  }
#endif
  return std::nullopt;
}

}  // namespace

int64_t cuda_workspace_bytes(const Params& params) {
  const std::optional<Plan> plan = cluster_plan_for(params);
  return plan && plan->hands_over ? kHandoverBytes * min<int64_t>(params.batch, kHandoverRows) : 0;
}

void run_cuda(const Params& params, Stream stream) {
  const std::optional<Plan> clusters = cluster_plan_for(params);
  const int64_t rows_per_launch =
      clusters && clusters->hands_over ? kHandoverRows : kMaxClusterBlocks / kMaxClusterSize;
  for (int64_t first = 0; first < params.batch; first += rows_per_launch) {
    const int64_t rows = min(params.batch - first, rows_per_launch);
#if OPKILN_WITH_HOPPER
    if (clusters) {
      launch_clusters(params, *clusters, first, rows, stream);
      continue;
    }
#endif
    launch_blocks(params, plan_block(row_bytes_of(params)), first, rows, stream);
  }
}

}  // namespace opkiln::kernels::sampling
