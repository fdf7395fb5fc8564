// Activation functions and their derivatives, for any value type V that has an Arithmetic<V>:
// float and double on CUDA, SIMD vectors of them on the CPU.
//
// Each is written in terms of e^-|z|, which cannot overflow and keeps its relative accuracy in the
// tails. NaN comes out only where NaN goes in.
#pragma once

#include <type_traits>

#include "kernels/core/portability.h"
#include "kernels/math/gate.h"

namespace opkiln::kernels::math {

// A specialisation offers the type Scalar and the functions abs, exp, fma, reciprocal, sqrt, max
// (either operand if one is NaN), decay<kMayBeRough> (exp(x) for x <= 0; rough is 17 bits),
// if_less(a, b, then, otherwise), if_at_most(likewise) and, for double, erfc.
template <class V>
struct Arithmetic;

template <class V>
struct Activations {
  using M = Arithmetic<V>;
  using Scalar = typename M::Scalar;

  OPKILN_HOST_DEVICE static V relu(V x) { return M::if_less(x, of(0), of(0), x); }

  OPKILN_HOST_DEVICE static V sigmoid(V x) { return logistic(x).value; }

  OPKILN_HOST_DEVICE static V silu(V x) { return floored(x, kFarForSilu) * logistic(x).value; }

  OPKILN_HOST_DEVICE static V silu_slope(V x) {
    const Logistic s = logistic(x);
    return M::fma(clamped(x, kFarForSilu), s.slope, s.value);
  }

  // x * Phi(x).
  OPKILN_HOST_DEVICE static V gelu(V x) { return floored(x) * normal_cdf(x); }

  OPKILN_HOST_DEVICE static V gelu_slope(V x) {
    return M::fma(clamped(x), normal_pdf(x), normal_cdf(x));
  }

  OPKILN_HOST_DEVICE static V gelu_curvature(V x) {
    const V near = clamped(x);
    return (of(2) - near * near) * normal_pdf(x);
  }

  OPKILN_HOST_DEVICE static V tanh_gelu(V x) { return floored(x) * logistic(cubic(x)).value; }

  OPKILN_HOST_DEVICE static V tanh_gelu_slope(V x) {
    const V near = clamped(x);
    const Logistic s = logistic(cubic(near));
    return M::fma(near * s.slope, cubic_slope(near), s.value);
  }

  OPKILN_HOST_DEVICE static V tanh_gelu_curvature(V x) {
    const V near = clamped(x);
    const Logistic s = logistic(cubic(near));
    const V rise = cubic_slope(near);
    const V bend = M::fma(of(1) - s.value - s.value, rise * rise, of(6 * kGeluCubic) * near);
    return s.slope * M::fma(near, bend, rise + rise);
  }

  OPKILN_HOST_DEVICE static V gated(V gate, V up, const Gate<Scalar>& constants) {
    const V g = capped(gate, V(constants.limit));
    const V z =
        g * M::fma(V(constants.cubic), capped(g * g, of(kMaxGateSquare)), V(constants.linear));
    return floored(g, kFarForSilu) * logistic(z).value *
           (clamped(up, constants.limit) + V(constants.shift));
  }

 private:
  // Past this every tail has underflowed, in double too. Holding x here avoids Inf * 0.
  static constexpr double kFar = 40;
  static constexpr double kFarForSilu = 800;

  struct Logistic {
    V value;
    V slope;
  };

  OPKILN_HOST_DEVICE static V of(double constant) { return V(static_cast<Scalar>(constant)); }

  OPKILN_HOST_DEVICE static V capped(V x, V limit) { return M::if_less(limit, x, limit, x); }
  OPKILN_HOST_DEVICE static V floored(V x, Scalar far = kFar) {
    return M::if_less(x, V(-far), V(-far), x);
  }
  OPKILN_HOST_DEVICE static V clamped(V x, Scalar far = kFar) {
    return M::if_less(V(far), x, V(far), floored(x, far));
  }

  OPKILN_HOST_DEVICE static V cubic(V x) {
    return x * M::fma(of(kGeluCubic), x * x, of(kGeluLinear));
  }
  OPKILN_HOST_DEVICE static V cubic_slope(V x) {
    return M::fma(of(3 * kGeluCubic), x * x, of(kGeluLinear));
  }

  OPKILN_HOST_DEVICE static Logistic logistic(V z) {
    const V decay = M::exp(M::abs(z) * of(-1));
    const V larger = M::reciprocal(of(1) + decay);
    const V smaller = decay * larger;
    return {M::if_less(z, of(0), smaller, larger), smaller * larger};
  }

  OPKILN_HOST_DEVICE static V bell(V x) { return M::exp(x * of(-0.5) * x); }

  OPKILN_HOST_DEVICE static V normal_pdf(V x) { return bell(x) * of(0.3989422804014327); }

  OPKILN_HOST_DEVICE static V normal_cdf(V x) {
    if constexpr (std::is_same_v<Scalar, double>) {
      return of(0.5) * M::erfc(x * of(-0.7071067811865476));
    } else {
      // Phi(-|x|) / bell(x) as a polynomial in t: a minimax fit on [0, 14.5] with a relative error
      // of 1e-7. It takes fewer instructions than erf, and shares its exponential with the density.
      const V t = M::reciprocal(M::fma(of(0.305), M::abs(x), of(1)));
      V ratio = M::fma(of(0.0366400562), t, of(-0.152750874));
      ratio = M::fma(ratio, t, of(0.185322877));
      ratio = M::fma(ratio, t, of(-0.0376277605));
      ratio = M::fma(ratio, t, of(0.120844018));
      ratio = M::fma(ratio, t, of(0.103472635));
      ratio = M::fma(ratio, t, of(0.122458848));
      ratio = M::fma(ratio, t, of(0.121640235));
      const V tail = ratio * t * bell(x);
      return M::if_less(x, of(0), tail, of(1) - tail);
    }
  }
};

}  // namespace opkiln::kernels::math
