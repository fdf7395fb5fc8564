// Sorts the shortlists that clusters have handed over, and draws from them. A block takes a row.

#include "kernels/cuda/launch.cuh"
#include "kernels/sampling/kernel.cuh"
#include "kernels/sampling/launchers.h"

namespace opkiln::kernels::sampling {
namespace {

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

}  // namespace

void launch_conclude(const Params& params, int64_t first_row, int64_t rows, Stream stream) {
  dispatch_weights(params.from_probs, params.temperature.data != nullptr, [&]<class Weights>() {
    cuda::launch(conclude_rows<Weights>,
                 {.action = "sampling",
                  .stream = stream,
                  .blocks = rows,
                  .threads = kConcludingThreads,
                  .pdl = current_gpu().pdl},
                 params, first_row);
  });
}

}  // namespace opkiln::kernels::sampling
