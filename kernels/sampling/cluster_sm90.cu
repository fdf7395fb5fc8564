// The Hopper path: one cluster for each row, which it reads once and keeps in shared memory.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/bulk_copy.cuh"
#include "kernels/sampling/kernel.cuh"
#include "kernels/sampling/launchers.h"

namespace opkiln::kernels::sampling {
namespace {

using Team = cuda::ClusterTeam;

// Each member asks for one stretch of the row's whole packs.
template <class T>
__device__ void prefetch_row(const Params& params, int64_t index) {
  const auto row =
      reinterpret_cast<uintptr_t>(static_cast<const T*>(params.scores) + index * params.row_stride);
  const uint32_t lead = -row % 16;
  const uint32_t row_bytes = params.vocabulary * sizeof(T);
  const uint32_t bytes = (row_bytes - lesser(lead, row_bytes)) / (16 * Team::size()) * 16;
  if (bytes > 0)
    ptx::prefetch_to_l2(reinterpret_cast<const void*>(row + lead + Team::member() * bytes), bytes);
}

template <class T, class Weights>
__global__ void __launch_bounds__(kClusterThreads, 3)
    sample_by_cluster(const Params params, const Plan plan, int64_t first_row) {
  cudaGridDependencySynchronize();
  const int64_t index = first_row + Team::index();
  sample_row<T, Weights, Team, kClusterThreads>(params, plan, index, [&] {
    const int64_t later = index + plan.prefetch_distance;
    if (threadIdx.x == 0 && later != index && later < params.batch) prefetch_row<T>(params, later);
  });
}

cuda::Launch shape_for(const Plan& plan, int64_t rows, Stream stream) {
  return {.action = "sampling",
          .stream = stream,
          .blocks = rows * plan.team_size,
          .threads = kClusterThreads,
          .shared_bytes = plan.shared_bytes,
          .cluster_size = plan.team_size,
          .starts_early = true};
}

}  // namespace

void launch_clusters(const Params& params, const Plan& plan, int64_t first_row, int64_t rows,
                     Stream stream) {
  cuda::Floats::dispatch(params.dtype, [&]<class T>() {
    dispatch_weights(params.from_probs, params.temperature.data != nullptr, [&]<class Weights>() {
      cuda::launch(sample_by_cluster<T, Weights>, shape_for(plan, rows, stream), params, plan,
                   first_row);
    });
  });
}

int largest_cluster(const Gpu& gpu) {
  // The query takes longer than a launch, and its answer is a property of the device.
  thread_local int known_device = -1;
  thread_local int size = 0;
  if (const int device = cuda::current_device(); device != known_device) {
    const Plan plan{.team_size = kMaxClusterSize, .shared_bytes = gpu.shared_bytes};
    const bool runs = cuda::resident_clusters(sample_by_cluster<float, LogitWeights>,
                                              shape_for(plan, 1, nullptr)) > 0;
    size = runs ? kMaxClusterSize : 8;  // 8 is guaranteed
    known_device = device;
  }
  return size;
}

}  // namespace opkiln::kernels::sampling
