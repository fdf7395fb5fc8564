// Takes a product with a GGUF weight to the packed kernels, or else to gguf_dense.h. All tensors
// are real matrices that have been checked, and no size is zero.
#pragma once

#include <vector>

#include "ops/gguf/weight.h"

namespace opkiln::ops {

// out = x * weight^T + bias, where the bias may be undefined, a row or a matrix.
void multiply(const at::Tensor& out, const at::Tensor& x, const GgufWeight& weight,
              const at::Tensor& bias);

// out = silu(product[2 * i]) * product[2 * i + 1].
at::Tensor multiply_gated(const at::Tensor& x, const GgufWeight& weight);

struct WeightPart {
  GgufWeight weight;
  at::Tensor bias;  // a row, or undefined
};

// The products of x's RMS norm with each part, side by side. If gated, there is one part.
at::Tensor multiply_normed(const at::Tensor& x, const at::Tensor& norm_weight, double epsilon,
                           const std::vector<WeightPart>& parts, bool is_gated);

// out = grad * weight.
void multiply_backward(const at::Tensor& out, const at::Tensor& grad, const GgufWeight& weight);

}  // namespace opkiln::ops
