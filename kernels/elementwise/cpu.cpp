#include <ATen/Parallel.h>

#include "kernels/elementwise/cpu_tier.h"

namespace opkiln::kernels::elementwise {

void run_cpu(const Params& params) {
  // Fewer elements than this do not repay waking another thread.
  constexpr int64_t kGrain = 16384;
  const auto run =
      cpu::dispatch_tier(cpu::best_tier(), []<cpu::Tier kTier>() { return &run_range<kTier>; });
  at::parallel_for(0, params.count, kGrain,
                   [&](int64_t begin, int64_t end) { run(params, begin, end); });
}

}  // namespace opkiln::kernels::elementwise
