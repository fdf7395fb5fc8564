// Entry points of softmax and its derivative.
#pragma once

#include <cstdint>

#include "kernels/cpu/tier.h"
#include "kernels/sweep/sweep.h"

namespace opkiln::kernels::softmax {

struct Params {
  sweep::Operands operands;  // for the derivative, x is the softmax's result
  bool is_backward;
  void* workspace;
};

void run_cpu(const Params& params);
template <cpu::Tier kTier>
void run_tier(const Params& params);

int64_t cuda_workspace_bytes(const Params& params);
void run_cuda(const Params& params, Stream stream);

}  // namespace opkiln::kernels::softmax
