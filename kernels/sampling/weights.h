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
OPKILN_HOST_DEVICE float exp2_of_depth(float exponent) {
#ifdef __CUDA_ARCH__
  return ptx::ex2_approx_ftz(exponent);
#else
  return exponent < -126.0f ? 0.0f : std::exp2(exponent);
#endif
}

// Beyond these no weight changes, and within them no depth turns into NaN.
OPKILN_HOST_DEVICE float bounded(float temperature) {
  return min(max(temperature, 0x1p-90f), 0x1p90f);
}

// A mass has the 24 significant bits of a float, and the masses in a section of mass_bins() differ
// by a factor below 4. So they share many low zero bits, and without those they fit in 27 bits.
class Grain {
 public:
  static constexpr uint32_t kLimit = 1u << 27;

  Grain() = default;
  // The first section starts at a weight of 2^top_exponent, and each spans so many halvings.
  OPKILN_HOST_DEVICE Grain(int top_exponent, float halvings)
      : per_section_(static_cast<int32_t>(halvings * -kOne)),
        first_((top_exponent - 23) * kOne + per_section_) {}

  OPKILN_HOST_DEVICE int zero_bits(int section) const { return fixed_point(section) / kOne; }
  // scale / 2^zero_bits, for a scale that is a power of two.
  OPKILN_HOST_DEVICE float reduce(float scale, int section) const {
    return math::float_of(math::bits_of(scale) - (fixed_point(section) & -kOne));
  }

 private:
  static constexpr int32_t kOne = 1 << 23;  // where a float has its exponent

  OPKILN_HOST_DEVICE int32_t fixed_point(int section) const {
    return max(first_ + per_section_ * section, 0);
  }

  int32_t per_section_ = 0;
  int32_t first_ = 0;
};

class LogitWeights {
 public:
  static constexpr bool kRefusesNegative = false;
  static constexpr float kWeightless = -math::kInfinity;
  static constexpr float kLowestWeighted = -math::kLargestFloat;

  OPKILN_HOST_DEVICE LogitWeights(float top, float temperature, int mass_bits)
      : top_(top),
        temperature_(bounded(temperature)),
        rate_(1.44269504088896341f / temperature_),
        scale_(math::power_of_two(mass_bits)) {}

  OPKILN_HOST_DEVICE float weight(float logit) const { return share(logit) * scale_; }
  OPKILN_HOST_DEVICE uint32_t in_grains(float logit, int section) const {
    return math::round_to_small_integer(share(logit) * grain().reduce(scale_, section));
  }
  // The lowest score whose weight is at least `ratio` of the top one, for a ratio in (0, 1).
  OPKILN_HOST_DEVICE float lowest_at(float ratio) const {
    return -math::subtract_down(-top_, temperature_ * std::log(ratio));
  }
  // These reach 31 below the top logit, whatever the temperature.
  OPKILN_HOST_DEVICE ScoreBins<EvenSteps> count_bins() const { return {EvenSteps(top_, -5)}; }
  // These reach down to a weight between e^-15 and e^-31 of the top one.
  OPKILN_HOST_DEVICE ScoreBins<EvenSteps> mass_bins() const {
    return {EvenSteps(top_, step_exponent())};
  }
  OPKILN_HOST_DEVICE Grain grain() const {
    constexpr float kRoundingRoom = 1.001f;
    return {math::exponent_of(scale_),
            kRoundingRoom * kSectionBins * math::power_of_two(step_exponent()) * rate_};
  }

 private:
  OPKILN_HOST_DEVICE float share(float logit) const {
    return exp2_of_depth((logit - top_) * rate_);
  }
  // A temperature that is a power of two gets the finer of its two choices.
  OPKILN_HOST_DEVICE int step_exponent() const {
    return math::exponent_of(temperature_ * 0.999f) - 5;
  }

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

  // The unit of mass is a power of two, so masses keep the exact ratios of the probabilities.
  OPKILN_HOST_DEVICE ProbabilityWeights(float top, float /*temperature*/, int mass_bits)
      : top_(top), unit_exponent_(max(math::exponent_of(top) + 1 - mass_bits, kDenormalExponent)) {}

  OPKILN_HOST_DEVICE float weight(float probability) const {
    return scaled(probability, -unit_exponent_);
  }
  // Where the unit is the smallest denormal, the product rounds to a whole mass by itself, and its
  // significand is that mass without the zero bits.
  OPKILN_HOST_DEVICE uint32_t in_grains(float probability, int /*section*/) const {
    const uint32_t bits =
        math::bits_of(scaled(std::fabs(probability), kDenormalExponent - unit_exponent_));
    return math::significand_of(bits);
  }
  OPKILN_HOST_DEVICE float lowest_at(float ratio) const {
    const double exact = static_cast<double>(top_) * ratio;
    const auto nearest = static_cast<float>(exact);
    return math::float_of(math::bits_of(nearest) + (nearest < exact ? 1 : 0));
  }
  OPKILN_HOST_DEVICE ScoreBins<RatioSteps> count_bins() const { return {RatioSteps(top_)}; }
  OPKILN_HOST_DEVICE ScoreBins<RatioSteps> mass_bins() const { return count_bins(); }
  OPKILN_HOST_DEVICE Grain grain() const {
    return {math::exponent_of(top_) + 1 - unit_exponent_, 1.0f};
  }

 protected:
  float top_;

 private:
  static constexpr int kDenormalExponent = -149;

  // In two steps, because the factor may be past a float's range. Only the second can round.
  OPKILN_HOST_DEVICE static float scaled(float value, int exponent) {
    const int second = min(max(exponent, -126), 127);
    return value * math::power_of_two(exponent - second) * math::power_of_two(second);
  }

  int unit_exponent_;
};

// Probabilities raised to 1 / temperature.
class TemperedProbabilityWeights : public ProbabilityWeights {
 public:
  OPKILN_HOST_DEVICE TemperedProbabilityWeights(float top, float temperature, int mass_bits)
      : ProbabilityWeights(top, temperature, mass_bits),
        temperature_(bounded(temperature)),
        rate_(1.0f / temperature_),
        scale_(math::power_of_two(mass_bits)) {}

  OPKILN_HOST_DEVICE float weight(float probability) const {
    if (temperature_ == 1.0f) return ProbabilityWeights::weight(probability);
    // The quotient is the more accurate form, as long as it does not underflow.
    const float ratio = probability / top_;
    const float depth =
        ratio >= 0x1p-126f ? std::log2(ratio) : std::log2(probability) - std::log2(top_);
    return exp2_of_depth(depth * rate_) * scale_;
  }
  OPKILN_HOST_DEVICE float lowest_at(float ratio) const {
    if (temperature_ == 1.0f) return ProbabilityWeights::lowest_at(ratio);
    return ProbabilityWeights::lowest_at(min(std::pow(ratio, temperature_), 1.0f));
  }
  Grain grain() const = delete;  // The bins follow the probabilities, not these weights.

 private:
  float temperature_;
  float rate_;
  float scale_;
};

// What a histogram adds up: tokens, or their masses.
struct ByCount {
  OPKILN_HOST_DEVICE uint64_t operator()(float /*score*/) const { return 1; }
  OPKILN_HOST_DEVICE static Grain grain() { return {}; }
  OPKILN_HOST_DEVICE static uint32_t in_grains(float /*score*/, int /*section*/) { return 1; }
};

template <class Weights>
struct ByMass {
  Weights weights;

  OPKILN_HOST_DEVICE uint64_t operator()(float score) const {
    return math::round_to_integer(weights.weight(score));
  }

  OPKILN_HOST_DEVICE Grain grain() const requires requires { weights.grain(); }
  { return weights.grain(); }
  // The mass without its zero bits.
  OPKILN_HOST_DEVICE uint32_t in_grains(float score, int section) const {
    return weights.in_grains(score, section);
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
