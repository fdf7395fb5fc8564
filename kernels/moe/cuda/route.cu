// Top-k routing, with a warp for each token.

#include "kernels/cuda/launch.cuh"
#include "kernels/moe/cuda/top_k.cuh"
#include "kernels/moe/moe.h"
#include "kernels/moe/ranking.h"

namespace opkiln::kernels::moe {
namespace {

using cuda::kWarpSize;

constexpr int kWarps = 4;

// The expert that ranks next after `previous`, or the first if that is -1.
template <class S>
__device__ __forceinline__ int next_expert(const S* logits, int experts, int previous) {
  using Expert = Candidate<S, int>;
  const Expert bound{logits[max(previous, 0)], previous};
  Expert best{-INFINITY, INT32_MAX};
#pragma unroll 1
  for (int id = threadIdx.x % cuda::kWarpSize; id < experts; id += cuda::kWarpSize) {
    const Expert own{logits[id], id};
    if ((previous < 0 || bound.is_before(own)) && own.is_before(best)) best = own;
  }
#pragma unroll 1
  for (int distance = cuda::kWarpSize / 2; distance > 0; distance /= 2) {
    const Expert other{__shfl_xor_sync(cuda::kAllLanes, best.logit, distance),
                       __shfl_xor_sync(cuda::kAllLanes, best.id, distance)};
    if (other.is_before(best)) best = other;
  }
  return best.id;
}

// By a warp whose lane r has the expert of rank r.
__device__ __forceinline__ void list_one_token(const Groups& groups, int expert, int top_k) {
  const int lane = threadIdx.x % kWarpSize;
  const int list = groups.sizes.lists - 1;
  if (lane < GroupSizes::kMaxLists) groups.counts[lane] = lane == list ? top_k : 0;
  if (lane >= top_k) return;
  groups.pairs[lane] = groups.places[lane] = lane;
  reinterpret_cast<int4*>(groups.lists)[list * groups.capacity + lane] = {expert, lane, 1, 0};
}

template <class S>
__global__ void __launch_bounds__(kWarps* kWarpSize) route(const RouteParams p) {
  const int lane = threadIdx.x % kWarpSize;
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const S* logits = static_cast<const S*>(p.logits) + token * p.experts;
  S* weights = static_cast<S*>(p.weights) + token * p.top_k;
  int64_t* ids = p.ids + token * p.top_k;
  const int experts = p.experts;
  cuda::pdl_trigger();
  cuda::pdl_wait();
  if (token >= p.tokens) return;

  if constexpr (std::is_same_v<S, float>) {
    if (p.renormalize && routes_in_registers(experts, p.top_k)) {
      const int id = top_experts(logits, experts, p.top_k);
      const float weight = renormalized_weight(logits, id, p.top_k);
      if (lane < p.top_k) ids[lane] = id, weights[lane] = weight;
      if (p.groups.lists != nullptr) list_one_token(p.groups, id, p.top_k);
      return;
    }
  }
  int id = next_expert(logits, experts, -1);
  const S largest = logits[id];
  double total = 0;
  for (int rank = 0; rank < p.top_k; ++rank) {
    if (rank > 0) id = next_expert(logits, experts, id);
    if (rank % kWarpSize != lane) continue;
    ids[rank] = id;
    weights[rank] = exp(logits[id] - largest);
    if (p.renormalize) total += weights[rank];
  }
  for (int other = lane; other < experts && !p.renormalize; other += kWarpSize)
    total += exp(logits[other] - largest);
  total = warp_sum(total);
  for (int rank = lane; rank < p.top_k; rank += kWarpSize) weights[rank] /= S(total);
}

}  // namespace

void run_cuda(const RouteParams& p, Stream stream) {
  cuda::launch(p.dtype == DType::kFloat64 ? route<double> : route<float>,
               {.action = "moe_route",
                .stream = stream,
                .blocks = ceil_div<int64_t>(p.tokens, kWarps),
                .threads = kWarps * kWarpSize,
                .pdl = current_gpu().pdl},
               p);
}

}  // namespace opkiln::kernels::moe
