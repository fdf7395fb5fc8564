// Products with the experts that `ids` names, on the CPU. All tensors are real and have been
// checked, and `out` is dense and not empty.
#pragma once

#include "ops/gguf/gemm.h"

namespace opkiln::ops {

void multiply_experts(const at::Tensor& out, const at::Tensor& x, const WeightPart& experts,
                      const at::Tensor& ids);
void multiply_experts_backward(const at::Tensor& out, const at::Tensor& grad,
                               const GgufWeight& experts, const at::Tensor& ids);

// `parts` are gate, up and down. The residual may be undefined.
void run_experts(const at::Tensor& out, const at::Tensor& x, const at::Tensor& ids,
                 const at::Tensor& weights, std::span<const WeightPart> parts,
                 kernels::math::Activation activation, const at::Tensor& residual);

}  // namespace opkiln::ops
