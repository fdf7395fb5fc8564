// Runs before a prefill kernel, and resets its counter. A bad page id spoils a whole sequence,
// while a task meets only its own pages, so a block here checks all that one long sequence needs.

#include "kernels/attention/cuda/launchers.h"
#include "kernels/cuda/launch.cuh"

namespace opkiln::kernels::attention {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) prepare_prefill(const Params p, const Plan plan) {
  cuda::pdl_trigger();
  cuda::pdl_wait();
  if (blockIdx.x == 0 && threadIdx.x == 0) *plan.tasks_claimed = 0;
  const Sequence sequence = sequence_at(p, blockIdx.x);
  if (sequence.queries <= plan.short_queries) return;

  const Indices table = p.pages_of(sequence.index);
  const Range entries = entries_for(p, needed_keys(p, sequence));
  bool is_bad = false;
#pragma unroll 8
  for (int entry = entries.begin + threadIdx.x; entry < entries.end; entry += kThreads) {
    is_bad |= !is_page(p, table[entry]);
  }
  is_bad = __syncthreads_or(is_bad) != 0;
  if (threadIdx.x == 0) plan.has_bad_page[sequence.index] = is_bad;
}

}  // namespace

void launch_prepare(const Params& p, const Plan& plan, Stream stream) {
  cuda::launch(prepare_prefill,
               {.action = "flash_attention_paged",
                .stream = stream,
                .blocks = p.batch,
                .threads = kThreads,
                .pdl = plan.pdl},
               p, plan);
}

}  // namespace opkiln::kernels::attention
