// The arithmetic under kernels/math, one value at a time.
#pragma once

#include <concepts>
#include <numbers>

#include "kernels/cuda/ptx/arithmetic.cuh"
#include "kernels/math/activations.h"

namespace opkiln::kernels::math {

template <std::floating_point V>
struct Arithmetic<V> {
  using Scalar = V;

  __device__ static V abs(V x) { return ::fabs(x); }
  __device__ static V exp(V x) { return ::exp(x); }
  template <bool kMayBeRough>
  __device__ static V decay(V x) {
    return kMayBeRough ? ptx::ex2_approx_ftz(x * std::numbers::log2e_v<V>) : ::exp(x);
  }
  __device__ static V max(V a, V b) { return ::fmax(a, b); }
  __device__ static V sqrt(V x) { return ::sqrt(x); }
  __device__ static V erfc(V x) { return ::erfc(x); }
  __device__ static V fma(V a, V b, V c) { return ::fma(a, b, c); }
  __device__ static V if_less(V a, V b, V then, V otherwise) { return a < b ? then : otherwise; }
  __device__ static V if_at_most(V a, V b, V then, V otherwise) {
    return a <= b ? then : otherwise;
  }
  __device__ static V reciprocal(V x) {
    if constexpr (std::same_as<V, float>) {
      return ptx::rcp_approx_ftz(x);
    } else {
      return 1 / x;
    }
  }
};

}  // namespace opkiln::kernels::math
