// Sampling with one cluster for each row, which it reads once and keeps in shared memory.
//
// While a leader sorts, the shared memory that it holds keeps the next cluster from starting. So
// when rows wait their turn, clusters hand their shortlists over to conclude.cu.
//
// An H100 holds 45 rows of 128,256 float32 scores at once, so a large batch takes as long as its
// waves of clusters stay resident. That time goes to shared-memory atomics and to the exchanges
// between blocks, so prefetching the next rows into L2 gains nothing. Leaving part of each row in
// L2, so that up to 198 run at once, gains up to 8% at batch 64 and loses 10% or more at 256.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/sampling/kernel.cuh"
#include "kernels/sampling/launchers.h"

namespace opkiln::kernels::sampling {

template <class T, class Weights>
__global__ void __launch_bounds__(kClusterThreads, 3)
    sample_by_cluster(const Params params, const Plan plan, int64_t first_row) {
  Handover<Weights>* handover = nullptr;
  if (plan.hands_over) {
    cuda::pdl_trigger();
    handover = static_cast<Handover<Weights>*>(params.workspace) + cuda::Cluster::index();
  }
  cuda::pdl_wait();
  sample_row<T, Weights, cuda::Cluster, kClusterThreads>(params, plan, first_row, handover);
}

template <DType kDType>
void launch_clusters(const Params& params, const Plan& plan, int64_t first_row, int64_t rows,
                     Stream stream) {
  dispatch_weights(params.from_probs, params.temperature.data != nullptr, [&]<class Weights>() {
    cuda::launch(sample_by_cluster<cuda::TypeOf<kDType>, Weights>,
                 {.action = "sampling",
                  .stream = stream,
                  .blocks = rows * plan.cluster_size,
                  .threads = kClusterThreads,
                  .shared_bytes = plan.shared_bytes,
                  .cluster_size = plan.cluster_size,
                  .pdl = current_gpu().pdl},
                 params, plan, first_row);
  });
}

}  // namespace opkiln::kernels::sampling
