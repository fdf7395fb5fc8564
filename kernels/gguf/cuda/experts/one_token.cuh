// A layer of experts for one token in two launches, since each launch is mostly latency.
//
// Each block routes the token for itself. In the gated product it is then one team, with some rows
// of one expert. In the down product it has the same rows of every chosen expert, each with a team
// of its own, and so makes the weighted sum. That launch starts beside the first, and takes up its
// weights meanwhile.
//
// A block of the gated product that PDL starts early first routes once on logits that may be old,
// so that those instructions are at hand. Warming up the products too is slower.
#pragma once

#include "kernels/cuda/ptx/fence.cuh"
#include "kernels/gguf/cuda/experts/mainloop.cuh"
#include "kernels/moe/cuda/top_k.cuh"

namespace opkiln::kernels::gguf {

// Its `expert` may be Groups::kSkipped.
struct Choice {
  int expert;
  float weight;
};

// By a warp: lane r gets the expert of rank r, and lane top_k the shared one.
__device__ __forceinline__ Choice choose(TokenChoice token, int experts, bool is_gated) {
  const int rank = threadIdx.x;
  const float shared_logit = token.shared_logit == nullptr ? 0 : *token.shared_logit;
  Choice choice{0, 1};
  if (token.logits != nullptr) {
    choice.expert = moe::top_experts(token.logits, experts, token.top_k);
    if (!is_gated)
      choice.weight = moe::renormalized_weight(token.logits, choice.expert, token.top_k);
  } else if (rank < token.top_k) {
    const int64_t id = token.ids[rank];
    const bool is_expert = id >= 0 && id < experts;
    choice.expert = is_expert ? id : moe::Groups::kSkipped;
    if (!is_gated) choice.weight = is_expert || id == -1 ? token.weights[rank] : math::kNan;
  }
  if (rank == token.top_k && !is_gated) choice.weight = __fdividef(1, 1 + __expf(-shared_logit));
  return choice;
}

// What follows the stages in shared memory: the choices, a sum for each warp and each of its rows,
// and for each team and result the factor and the term that make it a part of the whole.
struct OneTokenMemory {
  __device__ OneTokenMemory(const OneTokenPlan& plan, uint8_t* shared)
      : choices(reinterpret_cast<Choice*>(shared + plan.results_offset)),
        sums(reinterpret_cast<float*>(choices + ExpertGemvPlan::kMaxWarps)),
        affines(
            reinterpret_cast<float2*>(sums + plan.teams * plan.team_warps() * plan.warp_rows())) {}

  Choice* choices;
  float* sums;
  float2* affines;
};

// A block's place. Its results go by step, warp group and row of the tile.
class OneTokenBlock {
 public:
  __device__ OneTokenBlock(const ExpertParams& p, const OneTokenPlan& plan) : p_(p), plan_(plan) {}

  __device__ int rank(int team) const { return int(blockIdx.x) / plan_.blocks_per_expert + team; }
  __device__ ExpertSource source(int team) const {
    return {p_, plan_, rank(team) == p_.choice.top_k};
  }
  __device__ int first_step() const {
    return int(blockIdx.x) % plan_.blocks_per_expert * plan_.block_steps;
  }
  __device__ int steps() const { return min(plan_.block_steps, plan_.row_steps - first_step()); }
  __device__ int results() const { return 16 * plan_.warp_groups * steps(); }
  __device__ int row_of(int result) const {
    const int tile = result / 16;
    return plan_.row_of(first_step() + tile / plan_.warp_groups, result % 8, result & 8) +
           tile % plan_.warp_groups;
  }

 private:
  const ExpertParams& p_;
  const OneTokenPlan& plan_;
};

// The producers fill the stages in turn. In the down product the consumers have nothing to do yet,
// and share out the first round.
__device__ __forceinline__ void fill_stages(const ExpertParams& p, const OneTokenPlan& plan,
                                            uint8_t* shared, int warp) {
  const OneTokenBlock block(p, plan);
  const int consumers = plan.teams * plan.team_warps();
  const int first_round = p.is_gated ? 0 : plan.teams * plan.stages;
  const int all = plan.teams * block.steps() * plan.phases;
  const bool is_producer = warp >= consumers;
#pragma unroll 1
  for (int i = is_producer ? first_round + warp - consumers : warp;
       i < (is_producer ? all : min(all, first_round));
       i += is_producer ? plan.producers : consumers) {
    const int turn = i / plan.teams;
    const int team = i - turn * plan.teams;
    const int expert = OneTokenMemory(plan, shared).choices[block.rank(team)].expert;
    if (expert == moe::Groups::kSkipped) continue;
    const TeamPipeline pipeline(plan, shared, team, turn);
    if (is_producer) pipeline.producer_acquire();
    pipeline.fill(block.source(team), expert, block.first_step() + turn / plan.phases,
                  turn % plan.phases * plan.phase_k_tiles);
  }
}

template <class T>
struct OneTokenConsumer {
  __device__ const T* x_row(int row) const { return row > 0 ? nullptr : x; }

  template <class Mma, class Row>
  __device__ __forceinline__ void add(const Mma& mma, Row upper, Row lower, bool is_first) const {
    const float product = mma.multiply(upper, lower);
    if (threadIdx.x % 2 == 0) *sum = fmaf(product, Mma::kUnit, is_first ? 0 : *sum);
  }

  __device__ void end_rows() { sum += 16; }

  const T* x;
  float* sum;  // of this lane's row in the current step
};

template <class T>
__device__ __forceinline__ void consume_one_token(const ExpertParams& p, const OneTokenPlan& plan,
                                                  uint8_t* shared, int block_warp) {
  const OneTokenBlock block(p, plan);
  const OneTokenMemory memory(plan, shared);
  const int lane = threadIdx.x % cuda::kWarpSize;
  const int team = block_warp / plan.splits / plan.warp_groups;
  const int warp = block_warp - team * plan.team_warps();
  const ExpertSource source = block.source(team);
  const Choice choice = memory.choices[block.rank(team)];
  const ExpertJob job{ptx::uniform(choice.expert), block.first_step(),
                      block.first_step() + block.steps()};
  const bool is_skipped = job.expert == moe::Groups::kSkipped;
#pragma unroll 1
  for (int i = warp * cuda::kWarpSize + lane; i < block.results();
       i += plan.team_warps() * cuda::kWarpSize) {
    const int row = min(block.row_of(i), p.rows - 1);
    const float2 affine = is_skipped ? float2{} : source.affine<T>(job.expert, row, i & 8);
    const bool has_residual = team == 0 && p.residual != nullptr;
    const float residual = has_residual ? float(static_cast<const T*>(p.residual)[row]) : 0;
    memory.affines[team * block.results() + i] = {affine.x * choice.weight,
                                                  fmaf(affine.y, choice.weight, residual)};
  }
  float* sums = memory.sums + block_warp * plan.warp_rows();
  if (is_skipped) {
#pragma unroll 1
    for (int i = lane; i < plan.warp_rows(); i += cuda::kWarpSize) sums[i] = 0;
    return cuda::pdl_wait();
  }
  OneTokenConsumer<T> consumer{static_cast<const T*>(p.x) + (p.is_gated ? 0 : team * p.columns),
                               sums + lane % 4 * 4 + lane / 4};
  if (p.follows_gate) {
    cuda::pdl_wait();
    if (lane * 64 < p.columns) ptx::prefetch_l1(consumer.x + lane * 64);
  }
  with_format(source.weight().type, [&]<class Format>() {
    TeamPipeline pipeline(plan, shared, team);
    multiply_steps<Format, T, TwoRowMma<Format, T>>(source, warp, pipeline, job, shared, consumer);
  });
}

// After a block barrier.
template <class T>
__device__ __forceinline__ void store_one_token(const ExpertParams& p, const OneTokenPlan& plan,
                                                uint8_t* shared) {
  const OneTokenBlock block(p, plan);
  const OneTokenMemory memory(plan, shared);
  T* out = static_cast<T*>(p.out) + block.rank(0) * p.rows;
  const int results = block.results();
#pragma unroll 1
  for (int i = threadIdx.x; i / cuda::kWarpSize * cuda::kWarpSize < results; i += blockDim.x) {
    const int tile = i / 16;
    const float* sums = memory.sums + tile % plan.warp_groups * plan.splits * plan.warp_rows() +
                        tile / plan.warp_groups * 16 + i % 16;
    float total = 0;
#pragma unroll 4
    for (int warp = 0; i < results && warp < plan.teams * plan.splits; ++warp) {
      const int team = warp / plan.splits;
      const float2 affine = memory.affines[team * results + i];
      total +=
          fmaf(sums[warp * plan.warp_rows()], affine.x, warp == team * plan.splits ? affine.y : 0);
    }
    const float up = __shfl_xor_sync(cuda::kAllLanes, total, 8);
    if (const int row = block.row_of(i); i < results && row < p.rows && !(p.is_gated && i & 8))
      out[row] = T(p.is_gated ? gate_for<T>(total, up, p.gate) : total);
  }
}

// Blocks of the two launches share an SM, with 20 warps between them.
template <class T>
__global__ void __launch_bounds__(OneTokenPlan::kSmWarps* cuda::kWarpSize, 1)
    one_token_gemv(const __grid_constant__ ExpertParams p,
                   const __grid_constant__ OneTokenPlan plan) {
  extern __shared__ __align__(16) uint8_t shared[];
  static_assert(sizeof(Choice) * ExpertGemvPlan::kMaxWarps == OneTokenPlan::kChoiceBytes);
  set_up_block(p, plan, shared);
  // After the gated product all but x is there.
  if (p.follows_gate) ptx::fence_acquire_gpu();
  // A block of the gated product needs no rank below its own.
  TokenChoice token = p.choice;
  if (p.is_gated) token.top_k = min(token.top_k, OneTokenBlock(p, plan).rank(0) + 1);
#pragma unroll 1
  for (bool is_warm_up = plan.warms_up;; is_warm_up = false) {
    if (!is_warm_up) {
      if (!p.follows_gate) cuda::pdl_wait();
      cuda::pdl_trigger();
    }
    if (threadIdx.x < cuda::kWarpSize) {
      const Choice choice = choose(token, p.experts, p.is_gated);
      if (threadIdx.x < ExpertGemvPlan::kMaxWarps)
        OneTokenMemory(plan, shared).choices[threadIdx.x] = choice;
    } else if (const int column = (threadIdx.x - cuda::kWarpSize) * 64;
               p.is_gated && column < p.columns) {
      ptx::prefetch_l1(static_cast<const T*>(p.x) + column);
    }
    if (!is_warm_up) break;
  }
  __syncthreads();

  const int warp = ptx::uniform_warp_index();
  fill_stages(p, plan, shared, warp);
  if (warp < plan.teams * plan.team_warps()) consume_one_token<T>(p, plan, shared, warp);
  ptx::cp_async_commit_group();
  ptx::cp_async_wait_group<0>();
  __syncthreads();
  store_one_token<T>(p, plan, shared);
}

template <DType kDType>
void launch_one_token(const ExpertParams& params, const Gpu& gpu, Stream stream) {
  const OneTokenPlan plan = plan_one_token(params, gpu);
  const cuda::Launch launch = launch_for(plan, plan.producers, gpu, stream);
  constexpr auto kKernel = one_token_gemv<cuda::TypeOf<kDType>>;
  // Or an SM would set aside only the shared memory of the first launch.
  cuda::check(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                   cudaSharedmemCarveoutMaxShared),
              launch.action);
  cuda::launch(kKernel, launch, params, plan);
}

}  // namespace opkiln::kernels::gguf
