#include "kernels/softmax/softmax.h"

namespace opkiln::kernels::softmax {

void run_cpu(const Params& params) {
  cpu::dispatch_tier(cpu::best_tier(), [&]<cpu::Tier kTier>() { run_tier<kTier>(params); });
}

}  // namespace opkiln::kernels::softmax
