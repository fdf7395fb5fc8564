// Softmax along any dimension.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/export.h>

namespace opkiln {

OPKILN_API at::Tensor softmax_forward(const at::Tensor& input, int64_t dim = -1);
// Takes the result of softmax_forward, not its input.
OPKILN_API at::Tensor softmax_backward(const at::Tensor& grad_output, const at::Tensor& output,
                                       int64_t dim = -1);

}  // namespace opkiln
