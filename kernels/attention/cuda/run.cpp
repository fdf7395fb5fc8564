#include "kernels/attention/cuda/launchers.h"

namespace opkiln::kernels::attention {

int64_t cuda_workspace_bytes(const Params& params) {
  return plan_for(params, current_gpu()).workspace_bytes;
}

void run_cuda(const Params& params, Stream stream) {
  const Plan plan = plan_for(params, current_gpu());
  if (plan.one_query.blocks > 0) return launch_one_query(params, plan, stream);
#if OPKILN_WITH_CLUSTERS
  if (plan.cluster_size > 0) return launch_cluster_decode(params, plan, stream);
#endif
  if (plan.decode.blocks > 0) launch_decode(params, plan, stream);
  if (plan.prefill.blocks > 0) {
    launch_prepare(params, plan, stream);
    if (!plan.uses_wgmma) launch_prefill(params, plan, stream);
#if OPKILN_WITH_WGMMA
    if (plan.uses_wgmma) launch_wgmma_prefill(params, plan, stream);
#endif
  }
  if (params.is_ragged() || plan.decode.may_split || plan.prefill.may_split) {
    launch_finish(params, plan, stream);
  }
}

}  // namespace opkiln::kernels::attention
