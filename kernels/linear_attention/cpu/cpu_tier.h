#pragma once

#include "kernels/cpu/tier.h"
#include "kernels/linear_attention/linear_attention.h"

namespace opkiln::kernels::linear_attention {

// For a sequence that is computed.
template <cpu::Tier kTier>
void convolve(const ConvParams& params, const Sequence& sequence, Range channels);
template <cpu::Tier kTier>
void run_head(const DeltaParams& params, const Sequence& sequence, int head);

}  // namespace opkiln::kernels::linear_attention
