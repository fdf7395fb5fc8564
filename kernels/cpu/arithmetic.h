// The arithmetic under kernels/math, on SIMD vectors. For files that are compiled once per tier.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <numbers>

#include "kernels/math/activations.h"

namespace opkiln::kernels::math {

template <class S>
struct Arithmetic<at::vec::Vectorized<S>> {
  using Scalar = S;
  using V = at::vec::Vectorized<S>;

  static V abs(V x) { return x.abs(); }
  // No formula raises e to a positive power.
  static V exp(V x) { return decay<false>(x); }
  template <bool kMayBeRough>
  static V decay(V x) {
    if constexpr (std::is_same_v<S, float>) {
      // x = n ln 2 + r. Adding kShift rounds n and leaves n + 127 in the lowest bits.
      constexpr float kShift = 0x1.8p23f + 127;
      x = max(x, V(-88.0f));  // where n is -127, which makes the result 0
      const V shifted = fma(x, V(std::numbers::log2e_v<float>), V(kShift));
      const V n = shifted - V(kShift);
      const V r = fma(n, V(-1.42860677e-6f), fma(n, V(-0x1.62e4p-1f), x));
      V sum(0.00829031463f);  // A minimax fit of exp(r), within 1e-7.
      for (const float term : {0.0418979293f, 0.166676362f, 0.499991495f, 0.999999707f, 1.0f})
        sum = fma(sum, r, V(term));
      return sum * at::vec::cast<float>(at::vec::cast<int32_t>(shifted)
                                        << at::vec::Vectorized<int32_t>(23));
    } else {
      return x.exp();
    }
  }
  static V max(V a, V b) { return at::vec::clamp_min(a, b); }
  static V sqrt(V x) { return x.sqrt(); }
  static V erfc(V x) { return x.erfc(); }
  static V fma(V a, V b, V c) { return at::vec::fmadd(a, b, c); }
  static V reciprocal(V x) { return x.reciprocal(); }
  static V if_less(V a, V b, V then, V otherwise) { return V::blendv(otherwise, then, a < b); }
  static V if_at_most(V a, V b, V then, V otherwise) { return V::blendv(otherwise, then, a <= b); }
};

}  // namespace opkiln::kernels::math
