// A warp's choice of one token's experts.
#pragma once

#include "kernels/cuda/types.cuh"
#include "kernels/math/bits.h"

namespace opkiln::kernels::moe {

template <class S>
__device__ __forceinline__ S warp_sum(S value) {
#pragma unroll
  for (int distance = cuda::kWarpSize / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(cuda::kAllLanes, value, distance);
  return value;
}

// Above 255, and in the order of Candidate.
__device__ __forceinline__ uint32_t ordered_bits(float logit) {
  const uint32_t bits = math::bits_of(logit + 0.f);  // with one kind of zero, and one of NaN
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Lane r gets the expert of rank r, where routes_in_registers.
//
// A key has the upper 24 bits of a logit and then its expert, so one reduction finds each rank.
// Where those bits do not tell two neighbouring ranks apart, it starts again with two reductions.
__device__ __forceinline__ int top_experts(const float* logits, int experts, int top_k) {
  constexpr int kPerLane = 256 / cuda::kWarpSize;
  const int lane = threadIdx.x % cuda::kWarpSize;
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int id = i * cuda::kWarpSize + lane;
    const uint32_t ordered = ordered_bits(logits[min(id, experts - 1)]);
    keys[i] = id < experts ? (ordered & ~255u) | id : 0;
  }
  uint32_t previous = 0;
  int mine = 0;
  bool is_close = false;
#pragma unroll 1
  for (int rank = 0; rank <= top_k; ++rank) {
    // The keys below the previous one wrap around to the largest differences.
    uint32_t largest[2] = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) largest[i % 2] = max(largest[i % 2], keys[i] - previous);
    const uint32_t key = previous + __reduce_max_sync(cuda::kAllLanes, max(largest[0], largest[1]));
    is_close |= (key ^ previous) < 256;
    if (rank == lane) mine = key & 255;
    previous = key;
  }
  if (is_close) [[unlikely]] {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      keys[i] =
          keys[i] == 0 ? 0 : ordered_bits(logits[min(i * cuda::kWarpSize + lane, experts - 1)]);
#pragma unroll 1
    for (int rank = 0; rank < top_k; ++rank) {
      uint32_t largest = 0;
#pragma unroll
      for (const uint32_t key : keys) largest = max(largest, key);
      largest = __reduce_max_sync(cuda::kAllLanes, largest);
      int id = experts;
#pragma unroll
      for (int i = kPerLane - 1; i >= 0; --i)
        id = keys[i] == largest ? i * cuda::kWarpSize + lane : id;
      id = __reduce_min_sync(cuda::kAllLanes, id);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) keys[i] = id == i * cuda::kWarpSize + lane ? 0 : keys[i];
      if (rank == lane) mine = id;
    }
  }
  return lane < top_k ? mine : 0;
}

// The softmax over the chosen experts, for lanes that have theirs from top_experts.
__device__ __forceinline__ float renormalized_weight(const float* logits, int id, int top_k) {
  const float logit = logits[id];
  const float share = expf(logit - __shfl_sync(cuda::kAllLanes, logit, 0));
  return __fdividef(share, warp_sum(threadIdx.x % cuda::kWarpSize < top_k ? share : 0));
}

}  // namespace opkiln::kernels::moe
