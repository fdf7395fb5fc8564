// Elementwise operators. All but SiLU can be differentiated twice.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/export.h>

#include <string_view>

namespace opkiln {

// These broadcast and promote as torch does.
OPKILN_API at::Tensor vector_add(const at::Tensor& a, const at::Tensor& b);
OPKILN_API at::Tensor vector_mul(const at::Tensor& a, const at::Tensor& b);

OPKILN_API at::Tensor relu_forward(const at::Tensor& input);
OPKILN_API at::Tensor relu_backward(const at::Tensor& grad_output, const at::Tensor& input);

OPKILN_API at::Tensor sigmoid_forward(const at::Tensor& input);
// Takes the result of sigmoid_forward, not its input.
OPKILN_API at::Tensor sigmoid_backward(const at::Tensor& grad_output, const at::Tensor& output);

// `approximate` is "none" or "tanh".
OPKILN_API at::Tensor gelu_forward(const at::Tensor& input, std::string_view approximate = "none");
OPKILN_API at::Tensor gelu_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                    std::string_view approximate = "none");
// grad_output times GELU's second derivative at input.
OPKILN_API at::Tensor gelu_double_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                           std::string_view approximate = "none");

// silu(gate) * up, for tensors of one shape and dtype.
OPKILN_API at::Tensor silu_mul(const at::Tensor& gate, const at::Tensor& up);
OPKILN_API at::Tensor silu_backward(const at::Tensor& grad_output, const at::Tensor& input);

}  // namespace opkiln
