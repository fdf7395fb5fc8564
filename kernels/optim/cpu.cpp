#include "kernels/optim/update.h"

namespace opkiln::kernels::optim {

void run_cpu(const Params& params) {
  if (has_overflowed(params.numbers)) return;
  cpu::dispatch_tier(cpu::best_tier(), [&]<cpu::Tier kTier>() { run_tier<kTier>(params); });
  for (const Slot& slot : params.slots) {
    if (slot.steps_taken != nullptr) *slot.steps_taken += 1;
  }
}

}  // namespace opkiln::kernels::optim
