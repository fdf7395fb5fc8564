// Sampling with one block for each row, which it reads from global memory in every pass. It serves
// cards without clusters, and rows that no cluster can hold.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/sampling/kernel.cuh"
#include "kernels/sampling/launchers.h"

namespace opkiln::kernels::sampling {

template <class T, class Weights>
__global__ void __launch_bounds__(kBlockThreads, 1)
    sample_by_block(const Params params, const Plan plan, int64_t first_row) {
  sample_row<T, Weights, cuda::SingleBlock, kBlockThreads>(params, plan, first_row);
}

template <DType kDType>
void launch_blocks(const Params& params, const Plan& plan, int64_t first_row, int64_t rows,
                   Stream stream) {
  dispatch_weights(params.from_probs, params.temperature.data != nullptr, [&]<class Weights>() {
    cuda::launch(sample_by_block<cuda::TypeOf<kDType>, Weights>,
                 {.action = "sampling",
                  .stream = stream,
                  .blocks = rows,
                  .threads = kBlockThreads,
                  .shared_bytes = plan.shared_bytes},
                 params, plan, first_row);
  });
}

}  // namespace opkiln::kernels::sampling
