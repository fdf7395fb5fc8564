// The log-sum-exp merge of online softmaxes over different keys of one row. Warps, blocks, clusters
// and CPU threads all divide keys, and all meet through this.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/core/portability.h"

namespace opkiln::kernels::attention {

struct SoftmaxState {
  float row_max = -FLT_MAX;  // finite, so that a masked score always gets weight 0
  float row_sum = 0;

  // A merge is `raise` and then `add` for each part. They return the factors for this state's
  // accumulators and for the part's. `exp` is the exponential in the caller's unit of scores.
  template <int kParts, class Exp>
  OPKILN_HOST_DEVICE float raise(const SoftmaxState (&parts)[kParts], Exp exp) {
    float new_max = row_max;
    for (const SoftmaxState& part : parts) new_max = fmaxf(new_max, part.row_max);
    const float rescale = exp(row_max - new_max);
    row_max = new_max;
    row_sum *= rescale;
    return rescale;
  }

  template <class Exp>
  OPKILN_HOST_DEVICE float add(const SoftmaxState& part, Exp exp) {
    const float rescale = exp(part.row_max - row_max);
    row_sum += part.row_sum * rescale;
    return rescale;
  }

  // A sink is a logit that has no value. Returns the factor for the accumulators.
  OPKILN_HOST_DEVICE float add_sink(float logit) {
    const auto exp = [](float x) { return expf(x); };
    const SoftmaxState sink[] = {
        {fmaxf(logit, -FLT_MAX), logit == -INFINITY ? 0.f : logit - logit + 1}};
    const float rescale = raise(sink, exp);
    add(sink[0], exp);
    return rescale;
  }

  // A row that saw no key has a result of zeros.
  OPKILN_HOST_DEVICE float normalizer() const { return row_sum == 0 ? 0 : 1 / row_sum; }
  OPKILN_HOST_DEVICE float lse() const { return row_max + logf(row_sum); }
};

}  // namespace opkiln::kernels::attention
