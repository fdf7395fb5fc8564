// The order of a row's tokens, and ways to divide a stretch of it into histogram bins.
#pragma once

#include <cstdint>

#include "kernels/core/portability.h"
#include "kernels/math/bits.h"

namespace opkiln::kernels::sampling {

// A token's score and index in one integer. No two tokens share a rank, and a higher rank comes
// first: a larger score or, among equal scores, a lower index.
using Rank = uint64_t;

OPKILN_HOST_DEVICE Rank lowest_rank(float score) { return Rank{math::ordered_key(score)} << 32; }
OPKILN_HOST_DEVICE Rank highest_rank(float score) { return lowest_rank(score) | 0xffffffffu; }
OPKILN_HOST_DEVICE float score_of(Rank rank) {
  return math::value_of_key(static_cast<uint32_t>(rank >> 32));
}

class Ranking {
 public:
  OPKILN_HOST_DEVICE explicit Ranking(int32_t vocabulary)
      : spare_bits_(32 - math::bit_width(vocabulary | 1)) {}

  // The index sits right under the score, so that narrowing among ties crosses no empty bits.
  OPKILN_HOST_DEVICE Rank rank(float score, int32_t index) const {
    return lowest_rank(score) | ~(static_cast<uint32_t>(index) << spare_bits_);
  }
  OPKILN_HOST_DEVICE int32_t index_of(Rank rank) const {
    return static_cast<int32_t>(~static_cast<uint32_t>(rank) >> spare_bits_);
  }
  // A whole row of integers up to 2^mass_bits() adds up within 64 bits. The upper limit keeps
  // masses in the tail bin small: see Grain.
  OPKILN_HOST_DEVICE int mass_bits() const { return min(32 + spare_bits_, 46); }

 private:
  int spare_bits_;
};

// The ranks from low to high, both included.
struct Window {
  Rank low;
  Rank high;

  OPKILN_HOST_DEVICE bool contains(Rank rank) const { return low <= rank && rank <= high; }
  // True for the score of every token inside, and cheaper than forming the token's rank.
  OPKILN_HOST_DEVICE bool may_contain(float score) const {
    return (score >= score_of(low)) & (score <= score_of(high));
  }
};

// Stands for a window where tokens outside it would add nothing anyway.
struct WholeRow {
  OPKILN_HOST_DEVICE static bool contains(Rank /*rank*/) { return true; }
  OPKILN_HOST_DEVICE static bool may_contain(float /*score*/) { return true; }
};

// More bins leave fewer tokens to sort, but cost shared memory that the row itself needs.
inline constexpr int kBins = 1024;
inline constexpr int kSectionBins = 32;
inline constexpr int kTailBin = kBins - kSectionBins;

// Each kind of bins below numbers them from the highest rank down. `bin` places a token, and
// `window` gives exactly the ranks of `within` that `bin` sends there.

// Equal shares of a window's ranks. Applied again and again, they isolate any token.
class RankBins {
 public:
  static constexpr int kBits = 9;
  static constexpr int kCount = 1 << kBits;

  OPKILN_HOST_DEVICE explicit RankBins(Window whole)
      : high_(whole.high), shift_(max(math::bit_width(whole.high - whole.low) - kBits, 0)) {}

  OPKILN_HOST_DEVICE int bin(Rank rank) const { return static_cast<int>((high_ - rank) >> shift_); }
  OPKILN_HOST_DEVICE int bin(float /*score*/, Rank rank) const { return bin(rank); }
  OPKILN_HOST_DEVICE Window window(int bin, Window within) const {
    const Rank high = high_ - (static_cast<Rank>(bin) << shift_);
    return {high - min(high - within.low, (Rank{1} << shift_) - 1), high};
  }

 private:
  Rank high_;
  int shift_;
};

// Steps down from the row's top score; the tail bin takes all the rest. `Steps::below_top` counts
// whole steps up to a limit, and `Steps::start` is the largest score that is so many steps down.
template <class Steps>
struct ScoreBins {
  Steps steps;

  OPKILN_HOST_DEVICE int bin(float score, Rank /*rank*/) const {
    return steps.below_top(score, kTailBin);
  }
  OPKILN_HOST_DEVICE Window window(int bin, Window within) const {
    const Rank low = bin == kTailBin ? 0 : highest_rank(steps.start(bin + 1)) + 1;
    return {max(low, within.low), min(highest_rank(steps.start(bin)), within.high)};
  }
};

// Steps of one width, for logits. The width is a power of two and differences round down, so
// `below_top` and `start` agree for every float.
class EvenSteps {
 public:
  OPKILN_HOST_DEVICE EvenSteps(float top, int width_exponent)
      : top_(top), exponent_(width_exponent) {}

  OPKILN_HOST_DEVICE int below_top(float score, int limit) const {
    const float depth = math::subtract_down(top_, score);
    const float per_unit = math::power_of_two(-exponent_);
#ifdef __CUDA_ARCH__
    // Adding 2^23 leaves the integer part in the low bits, at a quarter of a conversion's cost.
    const uint32_t shifted = math::bits_of(__fmaf_rd(depth, per_unit, 0x1p23f));
    return static_cast<int>(::min(shifted - math::bits_of(0x1p23f), static_cast<uint32_t>(limit)));
#else
    return static_cast<int>(min(depth * per_unit, static_cast<float>(limit)));
#endif
  }
  OPKILN_HOST_DEVICE float start(int step) const {
    return math::subtract_down(top_, static_cast<float>(step) * math::power_of_two(exponent_));
  }

 private:
  float top_;
  int exponent_;
};

// For probabilities: a section of bins for each exponent, from the top score's down.
class RatioSteps {
 public:
  OPKILN_HOST_DEVICE explicit RatioSteps(float top)
      : top_bits_(math::bits_of(top) | math::kMantissaMask) {}

  OPKILN_HOST_DEVICE int below_top(float score, int limit) const {
    return static_cast<int>(min<uint32_t>((top_bits_ - math::bits_of(score)) >> kShift, limit));
  }
  OPKILN_HOST_DEVICE float start(int step) const {
    return math::float_of(top_bits_ - min(static_cast<uint32_t>(step) << kShift, top_bits_));
  }

 private:
  static constexpr int kShift = 18;
  uint32_t top_bits_;
};

}  // namespace opkiln::kernels::sampling
