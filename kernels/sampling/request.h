// One row's settings as the search wants them, and its result as the caller wants it.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/core/portability.h"
#include "kernels/math/bits.h"
#include "kernels/math/philox.h"
#include "kernels/sampling/ranks.h"
#include "kernels/sampling/sampling.h"

namespace opkiln::kernels::sampling {

struct Request {
  int32_t vocabulary;
  float temperature;  // positive
  int32_t top_k;      // the vocabulary when off
  float top_p;        // 1 when off
  float min_p;        // 0 when off, at most 1
  bool has_nan;
  bool draws;  // or else only the cut is wanted
  bool needs_kept_mass;
  math::Bits128 random;

  OPKILN_HOST_DEVICE Request(const Params& params, int64_t row)
      : vocabulary(params.vocabulary),
        draws(params.filtered == nullptr),
        needs_kept_mass(!draws || params.logprobs != nullptr) {
    const float given_temperature = params.temperature.value_or(row, 1.0f);
    const int64_t given_k = params.top_k.value_or(row, 0);
    const float given_p = params.top_p.value_or(row, 1.0f);
    const float given_min_p = params.min_p.value_or(row, 0.0f);
    const uint64_t seed = params.seed.is_given() ? params.seed[row] : params.generator.seed_of(row);
    random = math::philox(seed, {static_cast<uint64_t>(params.offset.value_or(row, 0)), 0});

    has_nan = std::isnan(given_temperature) || std::isnan(given_p) || std::isnan(given_min_p);
    const bool is_greedy = given_temperature <= 0.0f || given_p <= 0.0f;
    const bool has_k = given_k > 0 && given_k < vocabulary;
    temperature = given_temperature > 0.0f ? given_temperature : 1.0f;
    top_k = is_greedy ? 1 : has_k ? static_cast<int32_t>(given_k) : vocabulary;
    top_p = is_greedy ? 1.0f : min(given_p, 1.0f);
    min_p = min(max(given_min_p, 0.0f), 1.0f);
  }

  OPKILN_HOST_DEVICE bool has_top_k() const { return top_k < vocabulary; }
  OPKILN_HOST_DEVICE bool has_top_p() const { return top_p < 1.0f; }
  OPKILN_HOST_DEVICE bool has_min_p() const { return min_p > 0.0f; }

  OPKILN_HOST_DEVICE bool needs_mass() const { return draws || has_top_p(); }
  // Top-p weighs the tokens that min-p will drop. Without it, they can be dropped at once.
  OPKILN_HOST_DEVICE bool applies_min_p_last() const { return has_min_p() && has_top_p(); }

  // The least mass that reaches top_p of `total`, exactly.
  OPKILN_HOST_DEVICE uint64_t top_p_mass(uint64_t total) const {
    const uint64_t fraction = static_cast<uint64_t>(top_p * 0x1p64f);
    const bool has_remainder = fraction * total != 0;
    return max<uint64_t>(math::multiply_high(fraction, total) + (has_remainder ? 1 : 0), 1);
  }
};

// No score has this key, so it can mark a bad row.
inline constexpr Rank kBadRow = ~Rank{0};

// As it stands, the outcome of a bad row.
struct Outcome {
  Rank cut = kBadRow;  // when filtering: tokens of at least this rank stay
  int32_t token = 0;
  float logprob = math::kNan;

  OPKILN_HOST_DEVICE void store(const Params& params, int64_t row) const {
    params.tokens[row] = token;
    if (params.logprobs != nullptr) params.logprobs[row] = logprob;
  }
};

OPKILN_HOST_DEVICE float filtered_logit(float logit, Rank rank, Rank cut, float temperature) {
  if (cut == kBadRow) return math::kNan;
  return rank >= cut ? logit / temperature : -math::kInfinity;
}

}  // namespace opkiln::kernels::sampling
