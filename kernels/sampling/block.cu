// The portable path: one block for each row, which it reads from global memory in every pass.
// Hopper uses it too, for rows that no cluster can hold.

#include "kernels/cuda/launch.cuh"
#include "kernels/sampling/kernel.cuh"
#include "kernels/sampling/launchers.h"

namespace opkiln::kernels::sampling {
namespace {

template <class T, class Weights>
__global__ void __launch_bounds__(kBlockThreads, 1)
    sample_by_block(const Params params, const Plan plan, int64_t first_row) {
  sample_row<T, Weights, cuda::SingleBlock, kBlockThreads>(params, plan, first_row);
}

}  // namespace

void launch_blocks(const Params& params, const Plan& plan, int64_t first_row, int64_t rows,
                   Stream stream) {
  cuda::Floats::dispatch(params.dtype, [&]<class T>() {
    dispatch_weights(params.from_probs, params.temperature.data != nullptr, [&]<class Weights>() {
      cuda::launch(sample_by_block<T, Weights>,
                   {.action = "sampling",
                    .stream = stream,
                    .blocks = rows,
                    .threads = kBlockThreads,
                    .shared_bytes = plan.shared_bytes},
                   params, plan, first_row);
    });
  });
}

}  // namespace opkiln::kernels::sampling
