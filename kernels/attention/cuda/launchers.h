// The CUDA kernels of an attention call, in the order in which they run.
#pragma once

#include "kernels/attention/plan.h"

namespace opkiln::kernels::attention {

void launch_decode(const Params& p, const Plan& plan, Stream stream);
void launch_cluster_decode(const Params& p, const Plan& plan, Stream stream);
void launch_one_query(const Params& p, const Plan& plan, Stream stream);
void launch_prepare(const Params& p, const Plan& plan, Stream stream);
void launch_prefill(const Params& p, const Plan& plan, Stream stream);
void launch_wgmma_prefill(const Params& p, const Plan& plan, Stream stream);
void launch_finish(const Params& p, const Plan& plan, Stream stream);

// Calls `body.operator()<padded_dim>()`.
template <class Body>
void dispatch_dim(const Plan& plan, Body&& body) {
  if (plan.padded_dim == 64) return body.template operator()<64>();
  if (plan.padded_dim == 128) return body.template operator()<128>();
  if (plan.padded_dim == 256) return body.template operator()<256>();
  body.template operator()<512>();
}

}  // namespace opkiln::kernels::attention
