// Which sequences the delta rule takes a token at a time, and which in chunks.
#pragma once

#include "kernels/linear_attention/linear_attention.h"

namespace opkiln::kernels::linear_attention {

// Longer chunks would save on rounding and decaying the state, and cost more in their triangles.
inline constexpr int kChunk = 32;
inline constexpr int kChunkDim = 128;  // Smaller heads are padded to this.
// Up to here the recurrence is quicker than a chunk's two launches.
inline constexpr int kMaxStepTokens = 8;

// Tensor cores would round float32 inputs.
OPKILN_HOST_DEVICE bool takes_chunks(const DeltaParams& p, int length) {
  return p.dtype != DType::kFloat32 && max(p.key_dim, p.value_dim) <= kChunkDim &&
         length > kMaxStepTokens;
}

inline bool has_chunks(const DeltaParams& p) { return takes_chunks(p, p.batch.length); }

OPKILN_HOST_DEVICE bool is_chunked(const DeltaParams& p, const Sequence& sequence) {
  return sequence.is_computed && takes_chunks(p, sequence.length);
}

// Chunks count from the sequence's start, and again from its checkpoint.
OPKILN_HOST_DEVICE int end_of_chunk(const Sequence& sequence, int start) {
  return min(start + kChunk, start < sequence.checkpoint ? sequence.checkpoint : sequence.length);
}

// What cuda/prepare.cu leaves for cuda/chunked.cu, as a row for each head and token.
struct Workspace {
  struct Keys {
    uint16_t k[kChunkDim];
    uint16_t q[kChunkDim];
  };
  // The token's rows of its chunk's two triangles, and the decays within the chunk.
  struct Solved {
    uint16_t t[kChunk];
    uint16_t p[kChunk];
    float from_start;  // up to this token, and with it
    float to_end;      // after it
    float whole;
    float padding;
  };

  OPKILN_HOST_DEVICE static Keys* keys(const DeltaParams& p, int key_head, int token) {
    return static_cast<Keys*>(p.workspace) + int64_t{key_head} * p.batch.tokens + token;
  }
  OPKILN_HOST_DEVICE static Solved* solved(const DeltaParams& p, int head, int token) {
    return reinterpret_cast<Solved*>(keys(p, p.key_heads, 0)) + int64_t{head} * p.batch.tokens +
           token;
  }
  static int64_t bytes(const DeltaParams& p) {
    return p.batch.tokens * (p.key_heads * sizeof(Keys) + p.value_heads * sizeof(Solved));
  }
};

}  // namespace opkiln::kernels::linear_attention
