#include "kernels/pooling/pooling.h"

namespace opkiln::kernels::pooling {

void run_cpu(const Params& params) {
  cpu::dispatch_tier(cpu::best_tier(), [&]<cpu::Tier kTier>() { run_tier<kTier>(params); });
}

}  // namespace opkiln::kernels::pooling
