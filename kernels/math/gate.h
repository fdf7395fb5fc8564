// The activations of gated linear units (GLU), as values. All are one formula with other constants,
// so a kernel needs neither a branch nor a copy for each:
//
//   g = min(gate, limit)
//   g * sigmoid(g * (linear + cubic * g^2)) * (clamp(up, -limit, limit) + shift)
#pragma once

#include <cstdint>
#include <limits>

namespace opkiln::kernels::math {

enum class Activation : uint8_t {
  kSilu,           // SwiGLU, as in Llama
  kTanhGelu,       // GeGLU, as in Gemma
  kClampedSwiglu,  // as in gpt-oss
};

// x * (1 + tanh(u)) / 2 is x * sigmoid(2u), and 2u is x * (kGeluLinear + kGeluCubic * x^2).
inline constexpr double kGeluLinear = 1.5957691216057308;  // 2 * sqrt(2 / pi)
inline constexpr double kGeluCubic = 0.044715 * kGeluLinear;

template <class Scalar>
struct Gate {
  Scalar linear = 1;
  Scalar cubic = 0;
  Scalar limit = std::numeric_limits<Scalar>::infinity();
  Scalar shift = 0;

  static constexpr Gate of(Activation activation) {
    switch (activation) {
      case Activation::kTanhGelu:
        return {.linear = Scalar(kGeluLinear), .cubic = Scalar(kGeluCubic)};
      case Activation::kClampedSwiglu:
        return {.linear = Scalar(1.702), .limit = 7, .shift = 1};
      default:
        return {};
    }
  }
};

// Where g^2 is held, so that a `cubic` of 0 never meets an infinity. Every sigmoid is 0 or 1 there.
inline constexpr float kMaxGateSquare = 1e6;

}  // namespace opkiln::kernels::math
