// What the gated delta net's kernels share.
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/cuda/ptx/store.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/linear_attention/cuda/launchers.h"

namespace opkiln::kernels::linear_attention {

using cuda::kAllLanes;
using cuda::kWarpSize;

// Neighbouring elements that move in one instruction.
template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Run {
  T values[kCount];

  // Zeros unless `exists`.
  __device__ __forceinline__ static Run load(const void* from, bool exists = true) {
    Bits bits = {};
    if (exists) bits = *static_cast<const Bits*>(from);
    return reinterpret_cast<const Run&>(bits);
  }
  __device__ __forceinline__ static Run rounded(const float (&floats)[kCount]) {
    Run run;
#pragma unroll
    for (int i = 0; i < kCount; ++i) run.values[i] = T(floats[i]);
    return run;
  }

  __device__ __forceinline__ void store(void* to) const {
    *static_cast<Bits*>(to) = reinterpret_cast<const Bits&>(*this);
  }
  __device__ __forceinline__ void store_global(T* to) const {
    if constexpr (kBytes == 16) {
      ptx::st_global_v4(to, reinterpret_cast<const cuda::Pack<T>&>(*this));
    } else {
      store(to);
    }
  }
  __device__ __forceinline__ float operator[](int i) const { return float(values[i]); }

 private:
  static constexpr int kBytes = kCount * sizeof(T);
  using Bits = std::conditional_t<
      kBytes == 16, uint4,
      std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;
};

// Over each `kLanes` neighbouring lanes.
template <int kLanes>
__device__ __forceinline__ float sum_over(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// A 16-bit result can do with the approximate instructions.
template <class T>
__device__ __forceinline__ float silu(float x) {
  if constexpr (sizeof(T) == 4) return math::Activations<float>::silu(x);
  return x * ptx::rcp_approx_ftz(1 + ptx::ex2_approx_ftz(-std::numbers::log2e_v<float> * x));
}

// Calls `body(sequence)` in the whole warp, in order, for each that has tokens in `window` and that
// `is_wanted`. Offsets may be in any order, so every sequence of a ragged batch is looked at.
template <class IsWanted, class Body>
__device__ __forceinline__ void for_each_sequence(const Batch& batch, Range window,
                                                  IsWanted is_wanted, Body body) {
  const Range candidates = batch.offsets.is_given()
                               ? Range{0, batch.sequences}
                               : Range{window.begin / batch.length,
                                       min(ceil_div(window.end, batch.length), batch.sequences)};
  for (int first = candidates.begin; first < candidates.end; first += kWarpSize) {
    const int index = first + threadIdx.x % kWarpSize;
    const Sequence own = batch.at(min(index, candidates.end - 1));
    const bool is_found = index < candidates.end && own.first < window.end &&
                          own.first + own.length > window.begin && is_wanted(own);
    for (unsigned found = __ballot_sync(kAllLanes, is_found); found != 0; found &= found - 1) {
      const auto of = [&](int value) { return __shfl_sync(kAllLanes, value, __ffs(found) - 1); };
      body(Sequence{of(own.first), of(own.length), of(own.slot), of(own.initial_slot),
                    of(own.checkpoint_slot), of(own.checkpoint), true});
    }
  }
}

// Where this lane points ldmatrix_x4 within 16 x 16 values of 16 bits, so as to get their quarters
// row by row, or column by column.
__device__ __forceinline__ uint32_t by_rows(const void* tile, int pitch) {
  const int lane = threadIdx.x % kWarpSize;
  return ptx::shared_address(tile) + (lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 * 16;
}
__device__ __forceinline__ uint32_t by_columns(const void* tile, int pitch) {
  const int lane = threadIdx.x % kWarpSize;
  return ptx::shared_address(tile) + lane % 16 * pitch + lane / 16 * 16;
}

// A chunk's keys and queries in shared memory. The padding avoids bank conflicts.
struct alignas(16) KeyRow : Workspace::Keys {
  uint8_t padding[16];
};

}  // namespace opkiln::kernels::linear_attention
