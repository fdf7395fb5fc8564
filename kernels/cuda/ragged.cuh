#pragma once

#include "kernels/core/ragged.h"
#include "kernels/cuda/types.cuh"

namespace opkiln::kernels::cuda {

__device__ inline TokenStatus status_among_invalid_ranges(const RaggedBatch& batch, int token) {
  int valid = 0;
  int invalid = 0;
  for (int sequence = threadIdx.x % kWarpSize; sequence < batch.sequences; sequence += kWarpSize) {
    const TokenRange range = batch.range_of(sequence);
    (range.is_valid ? valid : invalid) += range.tokens.has(token);
  }
  return status_of_token(__reduce_add_sync(kAllLanes, valid),
                         __reduce_add_sync(kAllLanes, invalid));
}

// Calls `body(token, is_padding)` in the whole warp, which is one of `warps` that share the tokens.
template <class Body>
__device__ __forceinline__ void for_each_stray_token(const RaggedBatch& batch, int warp, int warps,
                                                     Body body) {
  bool is_valid = true;
  for (int sequence = threadIdx.x % kWarpSize; sequence < batch.sequences; sequence += kWarpSize)
    is_valid &= batch.range_of(sequence).is_valid;
  is_valid = __all_sync(kAllLanes, is_valid) != 0;
  const int64_t first = batch.offsets[0];
  const int64_t last = batch.offsets[batch.sequences];
  for (int token = warp; token < batch.tokens; token += warps) {
    const TokenStatus status = is_valid ? status_of_token(first <= token && token < last, 0)
                                        : status_among_invalid_ranges(batch, token);
    if (status != TokenStatus::kComputed) body(token, status == TokenStatus::kPadding);
  }
}

}  // namespace opkiln::kernels::cuda
