// Adam's formula and stochastic rounding, for both back ends.
#pragma once

#include <cmath>

#include "kernels/math/activations.h"
#include "kernels/math/bits.h"
#include "kernels/math/philox.h"
#include "kernels/optim/adam.h"

namespace opkiln::kernels::optim {

// What the host works out in float64. In float32, 1 - beta2 would keep only four digits.
template <class S>
struct Constants {
  OPKILN_HOST_DEVICE explicit Constants(const Settings& settings)
      : betas{S(settings.beta1), S(settings.beta2)},
        shares{S(1 - settings.beta1), S(1 - settings.beta2)},
        log_betas{S(std::log(settings.beta1)), S(std::log(settings.beta2))},
        epsilon(S(settings.epsilon)),
        coupled_decay(S(settings.is_decoupled ? 0 : settings.weight_decay)),
        decoupled_decay(S(settings.is_decoupled ? settings.weight_decay : 0)),
        sign(settings.maximizes ? -1 : 1) {}

  S betas[2];
  S shares[2];
  S log_betas[2];
  S epsilon;
  S coupled_decay;
  S decoupled_decay;
  S sign;
};

OPKILN_HOST_DEVICE bool has_overflowed(const Numbers& numbers) {
  return numbers.found_inf.read<float>() != 0;
}

// One step of one parameter.
template <class S>
class Update {
 public:
  OPKILN_HOST_DEVICE Update(const Constants<S>& constants, const Numbers& numbers, const Slot& slot)
      : constants_(constants),
        step_(slot.steps_taken != nullptr ? S(*slot.steps_taken) + 1 : numbers.step.read<S>()),
        is_due_(step_ >= 1 && !has_overflowed(numbers)) {
    const S lr = numbers.lr.read<S>();
    grad_factor_ = constants.sign / numbers.grad_scale.read<S>();
    shrink_ = lr * constants.decoupled_decay;
    // 1 - beta^step, without the cancellation.
    size_ = lr / -std::expm1(step_ * constants.log_betas[0]);
    root_factor_ = 1 / std::sqrt(-std::expm1(step_ * constants.log_betas[1]));
  }

  OPKILN_HOST_DEVICE bool is_due() const { return is_due_; }
  OPKILN_HOST_DEVICE uint32_t step() const { return static_cast<uint32_t>(min<S>(step_, 0x1p31)); }

  template <class V>
  OPKILN_HOST_DEVICE void apply(V& p, V g, V& m, V& v) const {
    using M = math::Arithmetic<V>;
    const Constants<S>& c = constants_;
    g = g * V(grad_factor_);
    if (c.coupled_decay != 0) g = M::fma(p, V(c.coupled_decay), g);
    if (shrink_ != 0) p = M::fma(p, V(-shrink_), p);
    m = M::fma(m, V(c.betas[0]), g * V(c.shares[0]));
    v = M::fma(v, V(c.betas[1]), g * V(c.shares[1]) * g);
    p = M::fma(m / M::fma(M::sqrt(v), V(root_factor_), V(c.epsilon)), V(-size_), p);
  }

 private:
  const Constants<S>& constants_;
  S step_;
  bool is_due_;
  S grad_factor_;
  S shrink_;
  S size_;
  S root_factor_;
};

// Rounds eight neighbouring values to bfloat16, each away from zero with the probability that
// makes the error 0 on average. The noise depends on the arguments alone.
class Noise {
 public:
  static constexpr int kSize = 8;
  enum Array : uint8_t { kParams, kM, kV };

  OPKILN_HOST_DEVICE Noise(uint64_t seed, uint32_t step, uint32_t stream, Array array,
                           int64_t index)
      : bits_(math::philox(seed, {static_cast<uint64_t>(index) / kSize << 2 | array,
                                  uint64_t{stream} << 32 | step})) {}

  OPKILN_HOST_DEVICE float round(float value, int lane) const {
    const auto noise = static_cast<uint32_t>((lane < 4 ? bits_.low : bits_.high) >> lane % 4 * 16);
    const float rounded = math::float_of((math::bits_of(value) + (noise & 0xffff)) & 0xffff0000);
    return std::fabs(value) < math::kInfinity ? rounded : value;
  }

 private:
  math::Bits128 bits_;
};

// Calls `body.operator()<T, Moment>()` with a back end's types.
template <class Floats, class Body>
void dispatch_types(const Params& params, const Body& body) {
  Floats::dispatch_with_float64(params.dtype, [&]<class T>() {
    if (params.has_float32_moments) return body.template operator()<T, Compute<T>>();
    body.template operator()<T, T>();
  });
}

}  // namespace opkiln::kernels::optim
