// The GEMV for one row of 16-bit x: with up to four weights, or with the experts that a token
// chose. Each such product takes a few microseconds, so what counts is the time from one to the
// next.
//
// A block has some pairs of weight rows, eight to a tile. Its consumers form warp groups, which
// take the tiles or the experts in turn. In a phase each warp of a group has one K tile of x:
//
//                 ◄──── phase 0 ────►  ◄──── phase 1 ────►
//   K tile          0    1    2    3     4    5    6    7
//   tile 0         w0   w1   w2   w3    w0   w1   w2   w3      warp group 0
//   tile 1         w4   w5   w6   w7    w4   w5   w6   w7      warp group 1
//
// Two more warps copy the weights, and one is the epilogue. Each block chooses a token's experts
// for itself, so a layer of them is two launches.
//
// With PDL a block takes half of an SM. The next launch's block sets up in the other half, and
// fills its stages if its weights cannot change.
#pragma once

#include "kernels/cuda/ptx/fence.cuh"
#include "kernels/gguf/cuda/launchers.h"
#include "kernels/gguf/cuda/one_row/consumer.cuh"
#include "kernels/gguf/cuda/one_row/epilogue.cuh"
#include "kernels/gguf/cuda/one_row/producer.cuh"
#include "kernels/gguf/cuda/with_format.cuh"

namespace opkiln::kernels::gguf {

// By a warp: lane r gets the expert of rank r, and lane top_k the shared one.
__device__ __forceinline__ Choice choose(TokenChoice token, int experts, bool needs_weights) {
  const int rank = threadIdx.x % cuda::kWarpSize;
  const float shared_logit = token.shared_logit == nullptr ? 0 : *token.shared_logit;
  Choice choice;
  if (token.logits != nullptr) {
    choice.expert = moe::top_experts(token.logits, experts, token.top_k);
    if (needs_weights)
      choice.weight = moe::renormalized_weight(token.logits, choice.expert, token.top_k);
  } else if (rank < token.top_k) {
    const int64_t id = token.ids[rank];
    const bool is_expert = id >= 0 && id < experts;
    choice.expert = is_expert ? id : -1;
    if (needs_weights) choice.weight = is_expert || id == -1 ? token.weights[rank] : math::kNan;
  }
  if (rank == token.top_k && needs_weights)
    choice.weight = __fdividef(1, 1 + __expf(-shared_logit));
  return choice;
}

// By the whole block. Its warps share the barriers, as in Pipeline::init_by_block.
__device__ __forceinline__ void set_up(const OneRowBlock& block, uint8_t* shared, int warp) {
  auto& barriers = *reinterpret_cast<OneRowBarriers*>(shared);
  const OneRowPart& part = block.part();
  const int threads = part.splits * cuda::kWarpSize;
  const int stages = block.warp_groups * part.stages;
  if (ptx::elect_sync()) {
#pragma unroll 1
    for (int i = warp; i < stages + part.tiles; i += blockDim.x / cuda::kWarpSize) {
      if (i < stages) {
        barriers.pipeline.init_stage(i, part.uses_tma ? 1 : cuda::kWarpSize, threads);
      } else {
        barriers.done[i - stages].init(threads * (block.is_sum() ? block.warp_groups : 1));
      }
    }
    ptx::fence_proxy_async();
  }
#pragma unroll 1
  for (int at = 16 * threadIdx.x; at < part.tiles * OneRowPlan::kTileSumBytes;
       at += 16 * blockDim.x)
    *reinterpret_cast<float4*>(shared + sizeof(OneRowBarriers) + at) = {};
#pragma unroll 1
  for (int i = 0; i <= block.is_shared(block.warp_groups - 1); ++i) {
    const OneRowPart& own = block.p.parts[block.index + i];
    if (own.codebook_offset == 0) continue;
    with_format(own.type, [&]<class Format>() {
      copy_codebook<Format, HasSigns<Format>>(shared + own.codebook_offset, blockDim.x);
    });
  }
  __syncthreads();
}

template <class T>
__global__ void __launch_bounds__(OneRowPlan::kSmWarps* cuda::kWarpSize, 1)
    one_row_gemv(const __grid_constant__ OneRowPlan p) {
  extern __shared__ __align__(16) uint8_t shared[];
  if (p.trigger == Trigger::kAtOnce) cuda::pdl_trigger();
  const OneRowBlock block(p);
  const int warp = ptx::uniform_warp_index();
  set_up(block, shared, warp);
  const int role = warp - p.warps;
  const int warp_group = warp / block.part().splits;
  const bool is_consumer = warp_group < block.warp_groups;
  const bool is_producer = role >= 0 && role < OneRowPlan::kProducers;
  const bool is_epilogue = role == OneRowPlan::kProducers;
  const bool is_dense = p.mode == OneRowMode::kDense;
  if (is_epilogue && p.norm_weight != nullptr) {
    const int at = 128 * (cuda::kWarpSize * blockIdx.x + threadIdx.x % cuda::kWarpSize);
    if (at < p.columns * (2 << p.has_float32_norm))
      ptx::prefetch_l2(static_cast<const uint8_t*>(p.norm_weight) + at);
  }

  const bool chooses = !is_dense && (is_producer || (block.is_sum() ? is_consumer : is_epilogue));
  const bool waits = (chooses || is_producer) && !p.reads_weights_early;
  // After the gated product all but x is there.
  if (chooses && !waits) ptx::fence_acquire_gpu();
  // A block of the gated product needs no rank below its own.
  TokenChoice token = p.choice;
  if (!block.is_sum()) token.top_k = min(token.top_k, block.rank + 1);
  Choice choice;
#pragma unroll 1
  for (bool is_warm_up = is_producer && p.warms_up;; is_warm_up = false) {
    if (waits && !is_warm_up) {
      cuda::pdl_wait();
      if (p.trigger == Trigger::kAfterWait) cuda::pdl_trigger();
    }
    if (chooses) choice = choose(token, p.experts, /*needs_weights=*/is_consumer);
    if (is_producer && (is_dense || !is_warm_up))
      produce(block, shared, role, choice.expert, /*only_prefetches=*/is_warm_up);
    if (!is_warm_up) break;
  }

  if (is_consumer) {
    const OneRowWarp own(block, shared, warp, warp_group, choice);
    if (block.is_sum() && own.split == 0) start_sums<T>(own, choice);
    return with_format(own.part.type, [&]<class Format>() { consume<Format, T>(own); });
  }
  if (is_epilogue) {
    const int expert = __shfl_sync(cuda::kAllLanes, choice.expert, block.rank);
    return store_rows<T>(block, shared, max(expert, 0));
  }
  if (is_producer) {
    cuda::pdl_trigger();
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
  }
  // A warp that left would free its registers for a second block of this launch.
  cuda::pdl_wait();
  reinterpret_cast<OneRowBarriers*>(shared)->done[block.part().tiles - 1].wait(0);
}

// Two blocks of one launch must not fit an SM, or those that PDL starts early would crowd onto a
// few. Yet a block of the next launch must. So launches claim over half of the shared memory and
// over half of the registers in turn. The first suits a product with a norm or a gate, which is the
// larger. No result depends on the claim.
inline void claim_over_half(cuda::Launch& launch, const OneRowPlan& plan, const Gpu& gpu) {
  static thread_local bool claims_registers = false;
  claims_registers = !claims_registers && plan.norm_weight == nullptr && !plan.is_gated;
  if (claims_registers) {
    launch.threads = (OneRowPlan::kSmWarps / 2 + 1) * cuda::kWarpSize;
  } else {
    launch.shared_bytes = max(launch.shared_bytes, over_half_of_shared_bytes(gpu));
  }
}

template <DType kDType>
void launch_one_row(const OneRowPlan& plan, const Gpu& gpu, Stream stream) {
  cuda::Launch launch{.action = "a product with one row",
                      .stream = stream,
                      .blocks = plan.blocks,
                      .threads = plan.threads(),
                      .shared_bytes = plan.shared_bytes,
                      .pdl = gpu.pdl};
  if (gpu.pdl) claim_over_half(launch, plan, gpu);
  constexpr auto kKernel = one_row_gemv<cuda::TypeOf<kDType>>;
  // Or an SM would set aside only the shared memory of the first launch.
  cuda::check(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                   cudaSharedmemCarveoutMaxShared),
              launch.action);
  cuda::launch(kKernel, launch, plan);
}

}  // namespace opkiln::kernels::gguf
