// What each Function computes. The CPU and CUDA kernels both take their formulas from here.
#pragma once

#include <type_traits>
#include <utility>

#include "kernels/elementwise/elementwise.h"
#include "kernels/math/activations.h"

namespace opkiln::kernels::elementwise {

template <Function kFunction>
inline constexpr int kInputCount =
    kFunction == Function::kRelu || kFunction == Function::kSigmoid ||
            kFunction == Function::kGelu || kFunction == Function::kTanhGelu
        ? 1
        : 2;

template <Function kFunction, class V>
OPKILN_HOST_DEVICE V evaluate(V a, [[maybe_unused]] V b) {
  using enum Function;
  using F = math::Activations<V>;
  using Scalar = typename F::Scalar;
  [[maybe_unused]] const V zero(Scalar{0});
  [[maybe_unused]] const V one(Scalar{1});

  if constexpr (kFunction == kAdd) return a + b;
  if constexpr (kFunction == kMultiply) return a * b;
  if constexpr (kFunction == kRelu) return F::relu(a);
  if constexpr (kFunction == kReluBackward) return F::M::if_at_most(b, zero, zero, a);
  if constexpr (kFunction == kSigmoid) return F::sigmoid(a);
  if constexpr (kFunction == kSigmoidBackward) return a * (one - b) * b;
  if constexpr (kFunction == kGelu) return F::gelu(a);
  if constexpr (kFunction == kGeluBackward) return a * F::gelu_slope(b);
  if constexpr (kFunction == kGeluDoubleBackward) return a * F::gelu_curvature(b);
  if constexpr (kFunction == kTanhGelu) return F::tanh_gelu(a);
  if constexpr (kFunction == kTanhGeluBackward) return a * F::tanh_gelu_slope(b);
  if constexpr (kFunction == kTanhGeluDoubleBackward) return a * F::tanh_gelu_curvature(b);
  if constexpr (kFunction == kSiluMultiply) return F::silu(a) * b;
  if constexpr (kFunction == kSiluBackward) return a * F::silu_slope(b);
  if constexpr (kFunction == kTanhGeluMultiply) return F::tanh_gelu(a) * b;
  if constexpr (kFunction == kSigmoidMultiply) return F::sigmoid(a) * b;
  if constexpr (kFunction == kClampedSwiglu) {
    constexpr auto kGate = math::Gate<Scalar>::of(math::Activation::kClampedSwiglu);
    return F::gated(a, b, kGate);
  }
}

// Calls `body.operator()<function>()`.
template <class Body>
void dispatch_function(Function function, Body&& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    ((function == Function{kIndex} ? body.template operator()<Function{kIndex}>() : void()), ...);
  }
  (std::make_integer_sequence<int, static_cast<int>(Function::kCount)>());
}

}  // namespace opkiln::kernels::elementwise
