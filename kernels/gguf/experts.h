// Entry points of the CUDA kernels that multiply by the experts that tokens chose.
#pragma once

#include "kernels/gguf/gguf.h"

namespace opkiln::kernels::gguf {

// A matrix for each expert. Its rows start at multiples of the layout's alignment.
struct ExpertMatrices {
  const uint8_t* data = nullptr;
  const void* bias = nullptr;    // dense [experts, rows] in x's dtype, or null
  const float* scale = nullptr;  // likewise
};

// One tensor of experts, or gate and up if they are alike.
struct ExpertWeight {
  int type = 0;
  int64_t expert_stride = 0;
  int64_t row_stride = 0;
  ExpertMatrices first;
  ExpertMatrices up;

  OPKILN_HOST_DEVICE bool is_given() const { return first.data != nullptr; }
};

// plan/experts.h chooses one.
enum class ExpertRoute : uint8_t {
  kOneToken,    // the GEMV of a whole layer's step for one token, with no groups
  kGemv,        // for a few tokens for each expert
  kGemm,        // for more; x is sorted
  kTransposed,  // the GEMM of the backward pass
  kPlain,       // any dtype and size, in either direction, without tensor cores
};

// One token's experts: by ids and weights, or else the `top_k` of its logits.
struct TokenChoice {
  int top_k = 0;
  Indices ids;
  const float* weights = nullptr;
  const float* logits = nullptr;
  const float* shared_logit = nullptr;
};

// A product for each pair of a token and an expert. x and `out` are dense and start at multiples of
// 16. The result has a row for each place, or if it is transposed for each pair.
struct ExpertParams {
  ExpertRoute route;
  DType dtype;
  int experts;
  int rows;  // of each matrix
  int columns;
  ExpertWeight routed;
  ExpertWeight shared;  // for kOneToken and kGemv: one more expert, of the same shape
  bool is_gated = false;
  bool is_transposed = false;
  math::Gate<float> gate;

  const void* x;
  int pairs;
  int shared_rows = 0;  // of x, for the shared expert, whose places follow those of the pairs
  int pairs_per_x_row;  // 0 if x has a row for each place
  void* out;
  moe::Groups groups;
  // Whether the kernel before is the gated product of the same pairs. It writes nothing but x.
  bool follows_gate = false;

  // For kOneToken. A pair's place is its rank, and a product that is not gated is added up.
  TokenChoice choice;
  const void* residual = nullptr;
};

void run_cuda(const ExpertParams& params, Stream stream);

}  // namespace opkiln::kernels::gguf
