// The Hopper path: one cluster for each row, which it reads once and keeps in shared memory.
//
// While a leader sorts, the shared memory that it holds keeps the next cluster from starting. So
// when rows wait their turn, clusters hand their shortlists over to a second kernel.

#include "kernels/cuda/launch.cuh"
#include "kernels/sampling/kernel.cuh"
#include "kernels/sampling/launchers.h"

namespace opkiln::kernels::sampling {
namespace {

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

// Every warp goes through the whole sort, so more threads only add instructions.
constexpr int kConcludingThreads = 256;

template <class Weights>
__global__ void __launch_bounds__(kConcludingThreads, 3)
    conclude_rows(const Params params, int64_t first_row) {
  using Sort = ShortlistSort<kConcludingThreads>;
  __shared__ SortArea area;
  __shared__ typename Sort::Scratch scratch;
  Sort::prepare(scratch);
  cuda::pdl_wait();

  const Handover<Weights>& row =
      static_cast<const Handover<Weights>*>(params.workspace)[blockIdx.x];
  const int size = row.size;
  if (size == 0) return;
  const Request request = row.request;
  const Decision<Weights> decision = row.decision;
  const Rank split = row.split;
  const uint64_t policy = ptx::createpolicy(/*is_last_use=*/true);
  for (int i = 2 * threadIdx.x; i < size; i += 2 * kConcludingThreads) {
    ptx::cp_async_cache_hint(&area.first[i], &row.ranks[i], policy);
  }
  ptx::cp_async_commit_group();
  ptx::cp_async_wait_group<0>();
  __syncthreads();

  const Shortlist list = Sort::run(area, scratch, size, split, decision.mass(request));
  if (threadIdx.x >= cuda::kWarpSize) return;
  const Outcome outcome = decision.make(request, list);
  if (threadIdx.x == 0) outcome.store(params, first_row + blockIdx.x);
}

cuda::Launch shape_for(const Plan& plan, int64_t rows, Stream stream, bool pdl) {
  return {.action = "sampling",
          .stream = stream,
          .blocks = rows * plan.cluster_size,
          .threads = kClusterThreads,
          .shared_bytes = plan.shared_bytes,
          .cluster_size = plan.cluster_size,
          .pdl = pdl};
}

}  // namespace

void launch_clusters(const Params& params, const Plan& plan, int64_t first_row, int64_t rows,
                     Stream stream) {
  cuda::Floats::dispatch(params.dtype, [&]<class T>() {
    dispatch_weights(params.from_probs, params.temperature.data != nullptr, [&]<class Weights>() {
      cuda::launch(sample_by_cluster<T, Weights>, shape_for(plan, rows, stream, /*pdl=*/true),
                   params, plan, first_row);
      if (!plan.hands_over) return;
      cuda::launch(conclude_rows<Weights>,
                   {.action = "sampling",
                    .stream = stream,
                    .blocks = rows,
                    .threads = kConcludingThreads,
                    .pdl = true},
                   params, first_row);
    });
  });
}

int largest_cluster(const Gpu& gpu) {
  // The query takes longer than a launch, and its answer is a property of the device.
  thread_local int known_device = -1;
  thread_local int size = 0;
  if (const int device = cuda::current_device(); device != known_device) {
    const Plan plan{.cluster_size = kMaxClusterSize, .shared_bytes = gpu.shared_bytes};
    const bool runs = cuda::resident_clusters(sample_by_cluster<float, LogitWeights>,
                                              shape_for(plan, 1, nullptr, /*pdl=*/false)) > 0;
    size = runs ? kMaxClusterSize : 8;  // 8 is guaranteed
    known_device = device;
  }
  return size;
}

}  // namespace opkiln::kernels::sampling
