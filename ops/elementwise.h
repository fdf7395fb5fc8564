#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "kernels/math/gate.h"

namespace opkiln::ops {

at::Tensor vector_add(const at::Tensor& a, const at::Tensor& b);
at::Tensor vector_mul(const at::Tensor& a, const at::Tensor& b);

at::Tensor relu_forward(const at::Tensor& input);
at::Tensor relu_backward(const at::Tensor& grad_output, const at::Tensor& input);

at::Tensor sigmoid_forward(const at::Tensor& input);
at::Tensor sigmoid_backward(const at::Tensor& grad_output, const at::Tensor& output);

at::Tensor gelu_forward(const at::Tensor& input, std::string_view approximate);
at::Tensor gelu_backward(const at::Tensor& grad_output, const at::Tensor& input,
                         std::string_view approximate);
at::Tensor gelu_double_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                std::string_view approximate);

at::Tensor silu_mul(const at::Tensor& gate, const at::Tensor& up);
at::Tensor silu_backward(const at::Tensor& grad_output, const at::Tensor& input);

// For tensors that are alike.
at::Tensor apply_gate(const at::Tensor& gate, const at::Tensor& up,
                      kernels::math::Activation activation);
at::Tensor sigmoid_mul(const at::Tensor& gate, const at::Tensor& x);

}  // namespace opkiln::ops
