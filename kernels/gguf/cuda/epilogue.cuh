#pragma once

#include "kernels/cuda/arithmetic.cuh"

namespace opkiln::kernels::gguf {

// silu(gate) * up, the result of a gated product. One of 16 bits takes five instructions.
template <class T>
__device__ __forceinline__ T gated(float gate, float up) {
  if constexpr (sizeof(T) == 4) return math::Activations<float>::silu(gate) * up;
  return T(gate *
           ptx::rcp_approx_ftz(1 + ptx::ex2_approx_ftz(gate * -std::numbers::log2e_v<float>)) * up);
}

}  // namespace opkiln::kernels::gguf
