// Matrix products. They are differentiable, and cast under autocast as torch's own are.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/export.h>

namespace opkiln {

// [m, k] by [k, n]. Without `use_tiled`, CUDA runs the plain kernel with one thread for each
// output.
OPKILN_API at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, bool use_tiled = true);

// [batch, m, k] by [batch, k, n].
OPKILN_API at::Tensor batched_matmul(const at::Tensor& a, const at::Tensor& b);

}  // namespace opkiln
