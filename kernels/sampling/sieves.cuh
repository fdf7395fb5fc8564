// Quick tests of whether a score may lie in some windows. A pass runs one on every score, so each
// takes as few instructions as it can. `misses` returns a word whose top bit is set for a score
// that is surely outside; a score that passes still needs the exact test.
#pragma once

#include <type_traits>

#include "kernels/sampling/ranks.h"
#include "kernels/sampling/weights.h"

namespace opkiln::kernels::sampling {

// For a sieve that lets some score of a warp through in most steps, so that a first look is wasted.
struct WithoutFirstLook {
  __device__ static bool surely_misses_all(const auto& /*scores*/) { return false; }
};

// For one window that reaches up to the row's top score.
class FloorSieve : public WithoutFirstLook {
 public:
  // With a floor of +0, a score of -0 would leave a negative zero.
  __device__ explicit FloorSieve(Window window)
      : floor_(score_of(window.low) == 0.0f ? -0.0f : score_of(window.low)) {}

  __device__ uint32_t misses(float score) const { return math::bits_of(score - floor_); }

 private:
  float floor_;
};

// For two windows of about the same width. Folding the line at their midpoint lays one on the
// other.
class LogitPairSieve : public WithoutFirstLook {
 public:
  __device__ LogitPairSieve(Window upper, Window lower) {
    const float ends[] = {score_of(upper.high), score_of(upper.low), score_of(lower.high),
                          score_of(lower.low)};
    const float high = 0.25f * ends[0] + 0.25f * ends[1];
    const float low = 0.25f * ends[2] + 0.25f * ends[3];
    middle_ = high + low;
    half_gap_ = high - low;
    // Measured with the test's own rounding, at every point where the distance can peak.
    radius_ = upper.may_contain(middle_) | lower.may_contain(middle_) ? half_gap_ : 0.0f;
    for (const float end : ends) radius_ = fmaxf(radius_, distance(end));
    radius_ = fabsf(radius_);
  }

  __device__ uint32_t misses(float score) const { return math::bits_of(radius_ - distance(score)); }

 private:
  __device__ float distance(float score) const { return fabsf(fabsf(score - middle_) - half_gap_); }

  float middle_;
  float half_gap_;
  float radius_;
};

// For two windows that span about as many floats each. Hopper adds and clamps in one instruction.
class ProbabilityPairSieve : public WithoutFirstLook {
 public:
  __device__ ProbabilityPairSieve(Window upper, Window lower)
      : upper_(math::bits_of(score_of(upper.low))),
        lower_(math::bits_of(score_of(lower.low))),
        width_(::max(math::bits_of(score_of(upper.high)) - upper_,
                     math::bits_of(score_of(lower.high)) - lower_)) {}

  __device__ uint32_t misses(float score) const {
    const uint32_t bits = math::bits_of(score);
    return width_ - __viaddmin_u32(bits, -lower_, __viaddmin_u32(bits, -upper_, width_ + 1));
  }

 private:
  uint32_t upper_;
  uint32_t lower_;
  uint32_t width_;
};

// For one narrow window. A Distance is at most its radius for the scores inside.
template <class Distance>
class NarrowSieve {
 public:
  __device__ explicit NarrowSieve(Window window)
      : distance_(score_of(window.low), score_of(window.high)) {}

  template <int kCount>
  __device__ bool surely_misses_all(const float (&scores)[kCount]) const {
    auto nearest = distance_(scores[0]);
#pragma unroll
    for (int i = 1; i < kCount; ++i) nearest = ::min(nearest, distance_(scores[i]));
    return nearest > distance_.radius;
  }
  __device__ uint32_t misses(float score) const {
    return distance_(score) > distance_.radius ? UINT32_MAX : 0;
  }

 private:
  Distance distance_;
};

struct FromCentre {
  float centre;
  float radius;

  __device__ FromCentre(float low, float high)
      : centre(0.5f * low + 0.5f * high), radius(fmaxf((*this)(low), (*this)(high))) {}
  __device__ float operator()(float logit) const { return fabsf(logit - centre); }
};

struct FloatsAboveLow {
  uint32_t low_bits;
  uint32_t radius;

  __device__ FloatsAboveLow(float low, float high)
      : low_bits(math::bits_of(low)), radius((*this)(high)) {}
  __device__ uint32_t operator()(float probability) const {
    return math::bits_of(probability) - low_bits;
  }
};

template <class Weights>
inline constexpr bool kAreLogits = std::is_same_v<Weights, LogitWeights>;

template <class Weights>
using SingleSieve =
    NarrowSieve<std::conditional_t<kAreLogits<Weights>, FromCentre, FloatsAboveLow>>;
template <class Weights>
using PairSieve = std::conditional_t<kAreLogits<Weights>, LogitPairSieve, ProbabilityPairSieve>;

}  // namespace opkiln::kernels::sampling
