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

  // The merged accumulator is own * (this one's) + the sum of parts[i] * (part i's).
  template <int kParts>
  struct Rescale {
    float own;
    float parts[kParts];
  };

  // `exp` is the exponential in the caller's unit of scores.
  template <int kParts, class Exp>
  OPKILN_HOST_DEVICE Rescale<kParts> merge(const SoftmaxState (&parts)[kParts], Exp exp) {
    float new_max = row_max;
    for (const SoftmaxState& part : parts) new_max = fmaxf(new_max, part.row_max);
    Rescale<kParts> rescale{.own = exp(row_max - new_max)};
    row_max = new_max;
    row_sum *= rescale.own;
    for (int i = 0; i < kParts; ++i) {
      rescale.parts[i] = exp(parts[i].row_max - new_max);
      row_sum += parts[i].row_sum * rescale.parts[i];
    }
    return rescale;
  }

  // A row that saw no key has a result of zeros.
  OPKILN_HOST_DEVICE float normalizer() const { return row_sum == 0 ? 0 : 1 / row_sum; }
  OPKILN_HOST_DEVICE float lse() const { return row_max + logf(row_sum); }
};

}  // namespace opkiln::kernels::attention
