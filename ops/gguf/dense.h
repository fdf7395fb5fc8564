// Products with a GGUF weight that no kernel reads packed: it is dequantized a part at a time, and
// multiplied as a dense matrix. All tensors are real matrices.
#pragma once

#include "ops/gguf/weight.h"

namespace opkiln::ops {

// How many rows of this length make one part, for activations like `x`.
int64_t rows_per_part(const at::Tensor& x, int64_t columns);

// out = x * weight^T + bias, where the bias may be undefined, a row or a matrix.
void multiply_dense(const at::Tensor& out, const at::Tensor& x, const GgufWeight& weight,
                    const at::Tensor& bias);

// The same on CUDA, for 16-bit x and no bias.
void multiply_dense_to_float32(const at::Tensor& out, const at::Tensor& x,
                               const GgufWeight& weight);

// results = grad * weight.
void multiply_dense_backward(at::Tensor results, const at::Tensor& grad, const GgufWeight& weight);

}  // namespace opkiln::ops
