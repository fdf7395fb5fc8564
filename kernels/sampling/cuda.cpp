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

std::optional<Plan> cluster_plan_for(const Params& params) {
  return plan_cluster(current_gpu(), params.batch, row_bytes_of(params),
                      params.filtered == nullptr);
}

template <DType kDType>
void launch(const Params& params, [[maybe_unused]] const std::optional<Plan>& clusters,
            int64_t first, int64_t rows, Stream stream) {
#if OPKILN_WITH_CLUSTERS
  if (clusters) {
    launch_clusters<kDType>(params, *clusters, first, rows, stream);
    if (clusters->hands_over) launch_conclude(params, first, rows, stream);
    return;
  }
#endif
  launch_blocks<kDType>(params, plan_block(row_bytes_of(params)), first, rows, stream);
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
  const auto launch_rows = params.dtype == DType::kFloat32   ? launch<DType::kFloat32>
                           : params.dtype == DType::kFloat16 ? launch<DType::kFloat16>
                                                             : launch<DType::kBFloat16>;
  for (int64_t first = 0; first < params.batch; first += rows_per_launch)
    launch_rows(params, clusters, first, min(params.batch - first, rows_per_launch), stream);
}

}  // namespace opkiln::kernels::sampling
