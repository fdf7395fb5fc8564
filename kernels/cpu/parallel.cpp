#include "kernels/cpu/parallel.h"

#include <ATen/Parallel.h>

#include "kernels/core/portability.h"

namespace opkiln::kernels::cpu {

void parallel_for(int64_t tasks, int64_t cost, c10::function_ref<void(int64_t, int64_t)> body) {
  // Fewer elements than this do not repay waking another thread.
  constexpr int64_t kGrain = 16384;
  at::parallel_for(0, tasks, ceil_div(kGrain, cost), body);
}

int thread_count() { return at::get_num_threads(); }

}  // namespace opkiln::kernels::cpu
