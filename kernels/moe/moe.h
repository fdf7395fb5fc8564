// Entry points of the kernels that route tokens to experts.
#pragma once

#include <cstdint>

#include "kernels/core/dtype.h"

namespace opkiln::kernels::moe {

// All arrays are dense, and no size is zero.
struct RouteParams {
  DType dtype;  // of logits and weights: float32 or float64
  const void* logits;
  int64_t tokens;
  int64_t experts;
  int64_t top_k;
  bool renormalize;
  void* weights;
  int64_t* ids;
};

void run_cpu(const RouteParams& params);

}  // namespace opkiln::kernels::moe
