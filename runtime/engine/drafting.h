// What speculative decoding keeps of one sequence.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

#include "runtime/engine/ngrams.h"

namespace opkiln::runtime {

// Of one sequence in a decode step, with its drafts. The GEMV and the delta rule's recurrence both
// serve so many.
inline constexpr int64_t kMaxDecodeTokens = 8;

// The model's state for one token.
struct StateRow {
  at::Tensor states;
  int64_t row = 0;
};

class Drafting {
 public:
  // The chance that a draft is right if those before it are.
  double acceptance() const { return hits_ / tries_; }

  // After a step, in which the sequence had `length` tokens.
  void note(int64_t drafted, int64_t accepted, int64_t length) {
    hits_ = kMemory * hits_ + double(accepted);
    tries_ = kMemory * tries_ + double(accepted + (accepted < drafted));
    const bool was_resting = length - last_length_ >= rest_;
    rest_ = accepted > 0 ? kLeastRest : was_resting ? std::min(2 * rest_, kMostRest) : rest_;
    last_length_ = length;
    next_try = length + rest_;
  }

  int64_t wanted = 0;    // in the next step
  int64_t next_try = 0;  // a length, for a sequence whose drafts have not paid
  int64_t mask_changed_at = -kMaxDecodeTokens;
  bool is_barred = false;

  NgramIndex ngrams;
  StateRow state;        // for an MTP head: that of the token before the last
  int64_t computed = 0;  // for a draft model, as the sequence's own

 private:
  // A longer memory is steadier, and slower to notice that the text has changed.
  static constexpr double kMemory = 0.85;
  // In tokens. Each try that fails doubles it.
  static constexpr int64_t kLeastRest = 16;
  static constexpr int64_t kMostRest = 256;

  double hits_ = 1.4;
  double tries_ = 2;
  int64_t last_length_ = INT32_MAX;
  int64_t rest_ = kLeastRest;
};

}  // namespace opkiln::runtime
