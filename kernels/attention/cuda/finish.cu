// The last kernel of an attention call. Its first warps merge the parts of rows whose keys were
// divided, a row at a time and in a fixed order. In a ragged batch, the others fill the tokens that
// do not belong to exactly one sequence. Merging within the launch before would need flags that
// were cleared before that.
//
// A warp that PDL starts early first merges a row of no parts, so that its instructions are at
// hand.

#include "kernels/attention/cuda/launchers.h"
#include "kernels/attention/cuda/merge.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/cuda/ragged.cuh"

namespace opkiln::kernels::attention {
namespace {

using cuda::kWarpSize;

constexpr int kWarps = 4;
// With more registers, or more warps that merge, two decode blocks would not fit beside this
// kernel.
constexpr int kMinBlocksPerSm = 6;
constexpr int kMaxMergers = 1021;  // warps; a prime, since real candidates recur at regular steps
constexpr int kMaxFillers = 256;
constexpr int kPartsAtOnce = 12;

// The rows that a pass may have left to merge.
OPKILN_HOST_DEVICE int candidates(const Pass& pass) {
  return pass.may_split ? pass.blocks * pass.slot_rows : 0;
}
OPKILN_HOST_DEVICE int mergers(const Plan& plan) {
  return min(candidates(plan.decode) + candidates(plan.prefill), kMaxMergers);
}
OPKILN_HOST_DEVICE int fillers(const Params& p) {
  return p.is_ragged() ? min(p.tokens, kMaxFillers) : 0;
}

struct Candidate {
  const Pass& pass;
  int block;
  int row;

  __device__ static Candidate at(const Plan& plan, int number) {
    const bool is_decode = number < candidates(plan.decode);
    const Pass& pass = is_decode ? plan.decode : plan.prefill;
    const int within = is_decode ? number : number - candidates(plan.decode);
    return {pass, within / pass.slot_rows, within % pass.slot_rows};
  }

  __device__ Merge merge(bool is_warm_up) const {
    return is_warm_up ? Merge{} : pass.merges[block];
  }

  __device__ bool needs_merging(bool is_warm_up) const {
    const Merge merge = this->merge(is_warm_up);
    return merge.parts > 0 && row < merge.rows.count;
  }
};

// Few candidates are real, so each lane looks at one and the warp then merges those.
template <class T>
__device__ __forceinline__ void merge_rows(const Params& p, const Plan& plan, int warp,
                                           bool is_warm_up) {
  const int lane = threadIdx.x % kWarpSize;
  const int count = candidates(plan.decode) + candidates(plan.prefill);
  for (int first = warp; first < count; first += kWarpSize * kMaxMergers) {
    const int mine = first + lane * kMaxMergers;
    unsigned real =
        __ballot_sync(cuda::kAllLanes,
                      mine < count && Candidate::at(plan, mine).needs_merging(is_warm_up)) |
        is_warm_up;
    for (; real != 0; real &= real - 1) {
      const Candidate found = Candidate::at(plan, first + (__ffs(real) - 1) * kMaxMergers);
      const Merge merge = found.merge(is_warm_up);
      const auto part_at = [&](int part) {
        const auto& [pass, block, row] = found;
        const int place =
            (block + (part == 0 ? pass.opening_slots : part * merge.step)) * pass.slot_rows + row;
        return Part{pass.lse + place, pass.out + place * p.dim};
      };
#pragma unroll 1
      for (int part = kPartsAtOnce + lane; part < merge.parts; part += kWarpSize) {
        const Part later = part_at(part);
        ptx::prefetch_l1(later.lse);
#pragma unroll 1
        for (int column = 0; column < p.dim; column += 32) ptx::prefetch_l1(later.out + column);
      }
      merge_row<T, kPartsAtOnce>(p, merge.rows.place(p, found.row), merge.parts, part_at);
    }
  }
}

template <class T>
__device__ void fill_stray_tokens(const Params& p, int warp) {
  const int lane = threadIdx.x % kWarpSize;
  cuda::for_each_stray_token(queries_of(p), warp, fillers(p), [&](int token, bool is_padding) {
    cuda::Pack<T> filling;
    for (T& value : filling.values) value = T(is_padding ? 0.f : NAN);
    const int64_t size = int64_t{p.heads()} * p.dim;
    for (int64_t i = lane * filling.kSize; i < size; i += kWarpSize * filling.kSize) {
      cuda::store_pack(static_cast<T*>(p.out) + token * size + i, filling);
    }
    for (int head = lane; head < p.heads(); head += kWarpSize) {
      p.lse[token * p.heads() + head] = is_padding ? -INFINITY : NAN;
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize, kMinBlocksPerSm)
    finish_attention(const __grid_constant__ Params p, const __grid_constant__ Plan plan) {
  cuda::pdl_trigger();
  // Neighbouring rows go to different SMs.
  const int warp = threadIdx.x / kWarpSize * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (bool is_warm_up = plan.pdl;; is_warm_up = false) {
    if (!is_warm_up) cuda::pdl_wait();
    if (warp < mergers(plan)) merge_rows<T>(p, plan, warp, is_warm_up);
    if (!is_warm_up) break;
  }
  if (warp >= mergers(plan) && warp - mergers(plan) < fillers(p))
    fill_stray_tokens<T>(p, warp - mergers(plan));
}

}  // namespace

void launch_finish(const Params& p, const Plan& plan, Stream stream) {
  cuda::Floats::dispatch(p.dtype, [&]<class T>() {
    cuda::launch(finish_attention<T>,
                 {.action = "flash_attention_paged",
                  .stream = stream,
                  .blocks = ceil_div(mergers(plan) + fillers(p), kWarps),
                  .threads = kWarps * kWarpSize,
                  .pdl = plan.pdl},
                 p, plan);
  });
}

}  // namespace opkiln::kernels::attention
