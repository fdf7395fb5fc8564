#include "kernels/cross_entropy/cross_entropy.h"

namespace opkiln::kernels::cross_entropy {

void run_cpu(const Params& params) {
  cpu::dispatch_tier(cpu::best_tier(), [&]<cpu::Tier kTier>() { run_tier<kTier>(params); });
}

}  // namespace opkiln::kernels::cross_entropy
