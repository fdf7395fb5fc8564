#include <optional>

#include "kernels/core/gpu.h"
#include "kernels/sampling/launchers.h"

namespace opkiln::kernels::sampling {

void run_cuda(const Params& params, Stream stream) {
  const int64_t element_bytes = size_of(params.dtype);
  const bool rows_are_aligned = reinterpret_cast<uintptr_t>(params.scores) % 16 == 0 &&
                                params.row_stride * element_bytes % 16 == 0;
  const int64_t row_bytes = params.vocabulary * element_bytes + (rows_are_aligned ? 0 : 15);

  constexpr int64_t kRowsPerLaunch = INT32_MAX / kMaxClusterSize;
  for (int64_t first = 0; first < params.batch; first += kRowsPerLaunch) {
    const int64_t rows = lesser(params.batch - first, kRowsPerLaunch);
#if OPKILN_WITH_HOPPER
    if (const Gpu gpu = current_gpu(); gpu.hopper) {
      if (const auto plan = plan_cluster(gpu, largest_cluster(gpu), rows, row_bytes)) {
        launch_clusters(params, *plan, first, rows, stream);
        continue;
      }
    }
#endif
    launch_blocks(params, plan_block(row_bytes), first, rows, stream);
  }
}

}  // namespace opkiln::kernels::sampling
