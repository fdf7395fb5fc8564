#pragma once

#include <cstdint>

#include "kernels/cpu/tier.h"
#include "kernels/elementwise/elementwise.h"

namespace opkiln::kernels::elementwise {

// Computes outputs [begin, end) on the calling thread.
template <cpu::Tier kTier>
void run_range(const Params& params, int64_t begin, int64_t end);

}  // namespace opkiln::kernels::elementwise
