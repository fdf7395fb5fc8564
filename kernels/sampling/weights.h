// From scores to weights. A token's *mass* is its weight rounded to an integer, on a scale where
// the row's top weight is close to 2^mass_bits. Integer sums do not depend on their order, which
// is why a row's result does not depend on how threads and blocks share it.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/core/portability.h"
#include "kernels/math/bits.h"
#include "kernels/sampling/ranks.h"

#ifdef __CUDACC__
#include "kernels/cuda/ptx/arithmetic.cuh"
#endif

namespace opkiln::kernels::sampling {

// A result that is flushed to zero here would round to no mass anyway.
OPKILN_SHARED float exp2_of_depth(float exponent) {
#ifdef __CUDA_ARCH__
  return ptx::exp2_flushed(exponent);
#else
  return exponent < -126.0f ? 0.0f : std::exp2(exponent);
#endif
}

// Finite and not zero, so that neither a depth of 0 nor one of -inf turns into NaN.
OPKILN_SHARED float rate_for(float numerator, float temperature) {
  return lesser(greater(numerator / temperature, 0x1p-126f), math::kLargestFloat);
}

class LogitWeights {
 public:
  static constexpr bool kRefusesNegative = false;
  static constexpr float kWeightless = -math::kInfinity;
  static constexpr float kLowestWeighted = -math::kLargestFloat;

  OPKILN_SHARED LogitWeights(float top, float temperature, int mass_bits)
      : top_(top),
        temperature_(temperature),
        rate_(rate_for(1.44269504088896341f, temperature)),
        scale_(math::power_of_two(mass_bits)) {}

  OPKILN_SHARED float weight(float logit) const {
    return exp2_of_depth((logit - top_) * rate_) * scale_;
  }
  // The lowest score whose weight is at least `ratio` of the top one, for a ratio in (0, 1).
  OPKILN_SHARED float lowest_at(float ratio) const {
    return -math::subtract_down(-top_, temperature_ * std::log(ratio));
  }
  // These reach 32 below the top logit, whatever the temperature.
  OPKILN_SHARED ScoreBins<EvenSteps> count_bins() const { return {EvenSteps(top_, -5)}; }
  // These reach down to a weight between e^-16 and e^-32 of the top one.
  OPKILN_SHARED ScoreBins<EvenSteps> mass_bins() const {
    return {EvenSteps(top_, math::exponent_of(temperature_ * 0.999f) - 5)};
  }

 private:
  float top_;
  float temperature_;
  float rate_;
  float scale_;
};

class ProbabilityWeights {
 public:
  static constexpr bool kRefusesNegative = true;
  static constexpr float kWeightless = 0.0f;
  static constexpr float kLowestWeighted = std::numeric_limits<float>::denorm_min();

  // The scale is a power of two, so masses keep the exact ratios of the probabilities. It comes as
  // two factors because a denormal row needs more than one float can hold.
  OPKILN_SHARED ProbabilityWeights(float top, float /*temperature*/, int mass_bits) : top_(top) {
    const bool is_denormal = math::exponent_of(top) == -127;
    const int top_exponent =
        is_denormal ? math::exponent_of(top * 0x1p32f) - 32 : math::exponent_of(top);
    const int exponent = mass_bits - 1 - top_exponent;
    first_scale_ = math::power_of_two(exponent / 2);
    second_scale_ = math::power_of_two(exponent - exponent / 2);
  }

  OPKILN_SHARED float weight(float probability) const {
    return probability * first_scale_ * second_scale_;
  }
  OPKILN_SHARED float lowest_at(float ratio) const {
    const double exact = static_cast<double>(top_) * ratio;
    const auto nearest = static_cast<float>(exact);
    return math::float_of(math::bits_of(nearest) + (nearest < exact ? 1 : 0));
  }
  OPKILN_SHARED ScoreBins<RatioSteps> count_bins() const { return {RatioSteps(top_)}; }
  OPKILN_SHARED ScoreBins<RatioSteps> mass_bins() const { return count_bins(); }

 protected:
  float top_;

 private:
  float first_scale_;
  float second_scale_;
};

// Probabilities raised to 1 / temperature.
class TemperedProbabilityWeights : public ProbabilityWeights {
 public:
  OPKILN_SHARED TemperedProbabilityWeights(float top, float temperature, int mass_bits)
      : ProbabilityWeights(top, temperature, mass_bits),
        temperature_(temperature),
        rate_(rate_for(1.0f, temperature)),
        scale_(math::power_of_two(mass_bits)) {}

  OPKILN_SHARED float weight(float probability) const {
    if (temperature_ == 1.0f) return ProbabilityWeights::weight(probability);
    // The quotient is the more accurate form, as long as it does not underflow.
    const float ratio = probability / top_;
    const float depth =
        ratio >= 0x1p-126f ? std::log2(ratio) : std::log2(probability) - std::log2(top_);
    return exp2_of_depth(depth * rate_) * scale_;
  }
  OPKILN_SHARED float lowest_at(float ratio) const {
    if (temperature_ == 1.0f) return ProbabilityWeights::lowest_at(ratio);
    return ProbabilityWeights::lowest_at(lesser(std::pow(ratio, temperature_), 1.0f));
  }

 private:
  float temperature_;
  float rate_;
  float scale_;
};

// What a histogram adds up: tokens, or their masses.
struct ByCount {
  OPKILN_SHARED uint32_t operator()(float /*score*/) const { return 1; }
};

template <class Weights>
struct ByMass {
  Weights weights;
  OPKILN_SHARED uint64_t operator()(float score) const {
    return math::round_to_integer(weights.weight(score));
  }
};

// Calls `body.operator()<Weights>()` for the kind of scores that a call has.
template <class Body>
void dispatch_weights(bool from_probs, bool has_temperature, Body&& body) {
  if (!from_probs) return body.template operator()<LogitWeights>();
  if (has_temperature) return body.template operator()<TemperedProbabilityWeights>();
  body.template operator()<ProbabilityWeights>();
}

}  // namespace opkiln::kernels::sampling
