// LoRA updates for a batch whose tokens have different adapters (BGMV).
#pragma once

#include <cstdint>

#include "kernels/core/dtype.h"
#include "kernels/core/gpu.h"
#include "kernels/core/views.h"

namespace opkiln::kernels::lora {

// Their addresses travel as launch parameters.
inline constexpr int kMaxAdapters = 8;

struct Factors {
  const void* a;  // [rank, columns]
  const void* b;  // [rank, rows rounded up to even]
  int rank;
};

// All tensors are dense and start at a multiple of 16 bytes.
struct Params {
  DType dtype;
  int64_t tokens;
  int64_t columns;
  int64_t rows;
  const void* y;  // [tokens, rows]
  const void* x;  // [tokens, columns]
  int adapters;
  int max_rank;
  Factors factors[kMaxAdapters];
  Indices ids;
  const void* norm_weight;  // null for no norm
  bool has_float32_norm;
  float epsilon;
  bool is_gated;
  void* out;
  void* workspace;  // x * a^T, as float32 [tokens, max_rank]
};

inline int64_t cuda_workspace_bytes(const Params& p) { return 4 * p.tokens * p.max_rank; }
void run_cuda(const Params& params, Stream stream);

}  // namespace opkiln::kernels::lora
