// Takes a product with a GGUF weight to the packed kernels, or else to dense.h. All tensors
// are real matrices that have been checked, and no size is zero.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/math/gate.h"
#include "ops/gguf/weight.h"

namespace opkiln::ops {

// out = x * weight^T + bias, where the bias may be undefined, a row or a matrix.
void multiply(const at::Tensor& out, const at::Tensor& x, const GgufWeight& weight,
              const at::Tensor& bias);
// The same with a dense matrix added, besides a bias.
void multiply(const at::Tensor& out, const at::Tensor& x, const GgufWeight& weight,
              const at::Tensor& bias, const at::Tensor& residual);

struct WeightPart {
  GgufWeight weight;
  at::Tensor bias;  // a row, or undefined
};

struct Product {
  at::Tensor out;
  at::Tensor x;
  WeightPart part;
};

// On the CPU, in float32 or float64. Every weight is readable, and all rows are dense.
void multiply_together(std::span<const Product> products);

using MaybeGate = std::optional<kernels::math::Activation>;

// The gate of each even column of x * weight^T + bias and the odd one after it.
at::Tensor multiply_gated(const at::Tensor& x, const WeightPart& part,
                          kernels::math::Activation activation);

// The products of x's RMS norm with each part, side by side. If gated, there is one part.
at::Tensor multiply_normed(const at::Tensor& x, const at::Tensor& norm_weight, double epsilon,
                           const std::vector<WeightPart>& parts, MaybeGate gate);

// out = grad * weight, where `out` is dense.
void multiply_backward(const at::Tensor& out, const at::Tensor& grad, const GgufWeight& weight);

}  // namespace opkiln::ops
