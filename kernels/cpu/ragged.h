#pragma once

#include <array>
#include <vector>

#include "kernels/core/ragged.h"

namespace opkiln::kernels::cpu {

// Calls `body(token, is_padding)`.
template <class Body>
void for_each_stray_token(const RaggedBatch& batch, Body body) {
  std::vector<std::array<int, 2>> changes(batch.tokens + 1);  // in the invalid and the valid ranges
  for (int index = 0; index < batch.sequences; ++index) {
    const TokenRange range = batch.range_of(index);
    ++changes[range.tokens.begin][range.is_valid];
    --changes[range.tokens.end][range.is_valid];
  }
  for (int token = 0, invalid = 0, valid = 0; token < batch.tokens; ++token) {
    invalid += changes[token][0];
    valid += changes[token][1];
    const TokenStatus status = status_of_token(valid, invalid);
    if (status != TokenStatus::kComputed) body(token, status == TokenStatus::kPadding);
  }
}

}  // namespace opkiln::kernels::cpu
