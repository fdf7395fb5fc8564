// Experts are ranked by their logits, which still differ where their probabilities have rounded to
// one value.
#pragma once

#include "kernels/core/portability.h"

namespace opkiln::kernels::moe {

template <class S, class Id>
struct Candidate {
  S logit;
  Id id;

  // NaN comes first, so that it reaches the weights.
  OPKILN_HOST_DEVICE bool is_before(const Candidate& other) const {
    const bool is_nan = logit != logit;
    if (is_nan != (other.logit != other.logit)) return is_nan;
    return logit > other.logit || (!(logit < other.logit) && id < other.id);
  }
};

}  // namespace opkiln::kernels::moe
