// Sequences that lie end to end along one axis of tokens, at offsets that only kernels read.
#pragma once

#include "kernels/core/views.h"

namespace opkiln::kernels {

struct Range {
  int begin;
  int end;

  OPKILN_HOST_DEVICE int size() const { return end - begin; }
  OPKILN_HOST_DEVICE bool has(int value) const { return begin <= value && value < end; }
};

// The tokens that exist between a sequence's two offsets.
struct TokenRange {
  Range tokens;
  bool is_valid;  // the offsets do not decrease, leave the range or lie too far apart
};

struct RaggedBatch {
  int sequences;
  int tokens;
  Indices offsets;  // without data, the batch is not ragged
  int length;       // of every sequence, or the most that one may have in a ragged batch

  OPKILN_HOST_DEVICE TokenRange range_of(int sequence) const {
    if (!offsets.is_given()) return {{sequence * length, (sequence + 1) * length}, true};
    const int64_t first = offsets[sequence];
    const int64_t last = offsets[sequence + 1];
    const auto clamped = [&](int64_t offset) {
      return static_cast<int>(max<int64_t>(0, min<int64_t>(offset, tokens)));
    };
    return {{clamped(min(first, last)), clamped(max(first, last))},
            0 <= first && first <= last && last <= tokens && last - first <= length};
  }
};

// A stray token is in no valid range, or in several. Its results are 0 if it is padding, and
// otherwise NaN.
enum class TokenStatus : uint8_t { kComputed, kPadding, kUndefined };

// Two valid ranges overlap only if an invalid one comes between them.
OPKILN_HOST_DEVICE TokenStatus status_of_token(int valid_ranges, int invalid_ranges) {
  if (valid_ranges == 1) return TokenStatus::kComputed;
  return valid_ranges + invalid_ranges == 0 ? TokenStatus::kPadding : TokenStatus::kUndefined;
}

}  // namespace opkiln::kernels
