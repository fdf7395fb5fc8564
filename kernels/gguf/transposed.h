// The entry point of the CUDA GEMM of the backward pass, which reads its weight packed.
#pragma once

#include "kernels/gguf/gguf.h"

namespace opkiln::kernels::gguf {

// out = grad * weight, in 16 bits. No size is zero, and `can_transpose` holds. `grad` and `out` are
// dense and start at multiples of 16.
struct TransposedParams {
  Weight weight;
  DType dtype;
  const void* grad;
  int rows;  // of `grad` and `out`
  void* out;
  const float* scale = nullptr;  // a factor for each row of the weight
  // If there are groups, each row is a pair, and `weight` and `scale` are the first expert's.
  moe::Groups groups{};
  int experts = 1;
  int64_t expert_stride = 0;
  void* workspace = nullptr;
};

int64_t cuda_workspace_bytes(const TransposedParams& params);
void run_cuda(const TransposedParams& params, Stream stream);

}  // namespace opkiln::kernels::gguf
