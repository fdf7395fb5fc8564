#include "kernels/norm/batch_norm.h"
#include "kernels/norm/rms_norm.h"

namespace opkiln::kernels::norm {

void run_cpu(const BatchParams& params) {
  cpu::dispatch_tier(cpu::best_tier(), [&]<cpu::Tier kTier>() { run_tier<kTier>(params); });
}

void run_cpu(const RmsParams& params) {
  cpu::dispatch_tier(cpu::best_tier(), [&]<cpu::Tier kTier>() { run_tier<kTier>(params); });
}

}  // namespace opkiln::kernels::norm
