// The arithmetic under kernels/math, on SIMD vectors. For files that are compiled once per tier.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include "kernels/math/activations.h"

namespace opkiln::kernels::math {

template <class S>
struct Arithmetic<at::vec::Vectorized<S>> {
  using Scalar = S;
  using V = at::vec::Vectorized<S>;

  static V abs(V x) { return x.abs(); }
  // The inline form is the quicker one. It flushes denormal results, and would lose a NaN.
  static V exp(V x) { return V::blendv(x.exp_u20(), x, x.isnan()); }
  static V rough_exp(V x) { return exp(x); }
  static V max(V a, V b) { return at::vec::clamp_min(a, b); }
  static V sqrt(V x) { return x.sqrt(); }
  static V erfc(V x) { return x.erfc(); }
  static V fma(V a, V b, V c) { return at::vec::fmadd(a, b, c); }
  static V reciprocal(V x) { return x.reciprocal(); }
  static V if_less(V a, V b, V then, V otherwise) { return V::blendv(otherwise, then, a < b); }
  static V if_at_most(V a, V b, V then, V otherwise) { return V::blendv(otherwise, then, a <= b); }
};

}  // namespace opkiln::kernels::math
