// Which tokens and which rows of the state pool each sequence of a call has.
#pragma once

#include "kernels/core/ragged.h"
#include "kernels/math/bits.h"

namespace opkiln::kernels::linear_attention {

struct Sequence {
  int first;  // token
  int length;
  int slot;
  int initial_slot;     // or -1, to start from zeros
  int checkpoint_slot;  // which also gets the state after the first `checkpoint` tokens
  int checkpoint;       // or 0
  bool is_computed;     // If not, the state is left alone and the results are `filling`.
  float filling;
};

struct Batch : RaggedBatch {
  int pool_size;
  Indices slots;
  Indices initial_slots;  // these three may be absent
  Indices checkpoint_slots;
  Indices checkpoint_lengths;

  // Reading these in the place of absent ones takes no branch, so a GPU starts all loads at once.
  OPKILN_HOST_DEVICE Indices or_slots(Indices indices) const {
    return indices.is_given() ? indices : slots;
  }

  // The slot to start from, or -1 if there is none or no such slot.
  OPKILN_HOST_DEVICE int start_of(int index) const {
    const int64_t slot = or_slots(initial_slots)[index];
    return 0 <= slot && slot < pool_size ? static_cast<int>(slot) : -1;
  }

  // One whose range is invalid has no tokens.
  OPKILN_HOST_DEVICE Sequence at(int index) const {
    const TokenRange range = range_of(index);
    const int count = range.is_valid ? range.tokens.size() : 0;
    const int64_t slot = slots[index];
    const int64_t initial = or_slots(initial_slots)[index];
    const int64_t given = or_slots(checkpoint_slots)[index];
    const int64_t after = or_slots(checkpoint_lengths)[index];
    const int64_t kept = checkpoint_slots.is_given() ? given : -1;
    const auto is_slot = [&](int64_t number) { return 0 <= number && number < pool_size; };
    const bool is_sound =
        is_slot(slot) && (initial == -1 || is_slot(initial)) &&
        (kept == -1 || (is_slot(kept) && kept != slot && 0 < after && after <= count));
    return {.first = range.tokens.begin,
            .length = count,
            .slot = static_cast<int>(slot),
            .initial_slot = static_cast<int>(initial),
            .checkpoint_slot = static_cast<int>(kept),
            .checkpoint = kept == -1 ? 0 : static_cast<int>(after),
            .is_computed = is_sound && count > 0,
            .filling = slot == -1 ? 0 : math::kNan};
  }
};

}  // namespace opkiln::kernels::linear_attention
