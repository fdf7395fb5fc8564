#pragma once

#include <ATen/core/Tensor.h>

namespace opkiln::ops {

at::Tensor softmax_forward(const at::Tensor& input, int64_t dim);
at::Tensor softmax_backward(const at::Tensor& grad_output, const at::Tensor& output, int64_t dim);

}  // namespace opkiln::ops
