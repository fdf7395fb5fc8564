// RMS norm and batch norm. Batch norm takes [batch, channels, ...], and one value for each channel
// in its other tensors. Those may be float32 beside 16-bit input.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/export.h>

#include <optional>
#include <tuple>

namespace opkiln {

// Over the last dimension. `weight` may be float32 beside 16-bit input.
OPKILN_API at::Tensor rms_norm(const at::Tensor& input,
                               const std::optional<at::Tensor>& weight = {}, double epsilon = 1e-6);
// The norm of input + residual, and that sum.
OPKILN_API std::tuple<at::Tensor, at::Tensor> rms_norm_residual(
    const at::Tensor& input, const at::Tensor& residual,
    const std::optional<at::Tensor>& weight = {}, double epsilon = 1e-6);
// (residual + the norm of input) * scale, which ends a branch in Gemma. It has no derivative. With
// `other`, the sum of the norms of input and other, each with its own weight, takes input's place.
OPKILN_API at::Tensor rms_norm_add(const at::Tensor& input, const at::Tensor& residual,
                                   const std::optional<at::Tensor>& weight = {},
                                   double epsilon = 1e-6,
                                   const std::optional<at::Tensor>& scale = {},
                                   const std::optional<at::Tensor>& other = {},
                                   const std::optional<at::Tensor>& input_weight = {},
                                   const std::optional<at::Tensor>& other_weight = {});
// The gradient of the input.
OPKILN_API at::Tensor rms_norm_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                        const std::optional<at::Tensor>& weight = {},
                                        double epsilon = 1e-6);

OPKILN_API at::Tensor batch_norm_forward(const at::Tensor& input, const at::Tensor& gamma,
                                         const at::Tensor& beta, const at::Tensor& running_mean,
                                         const at::Tensor& running_var, double epsilon = 1e-5);
// The gradients of input, gamma and beta.
OPKILN_API std::tuple<at::Tensor, at::Tensor, at::Tensor> batch_norm_backward(
    const at::Tensor& grad_output, const at::Tensor& input, const at::Tensor& gamma,
    const at::Tensor& mean, const at::Tensor& var, double epsilon = 1e-5);

// The result, and the batch's mean and biased variance.
OPKILN_API std::tuple<at::Tensor, at::Tensor, at::Tensor> batch_norm_train(const at::Tensor& input,
                                                                           const at::Tensor& gamma,
                                                                           const at::Tensor& beta,
                                                                           double epsilon = 1e-5);
// The gradients of input, gamma and beta. `mean` and `var` are batch_norm_train's results.
OPKILN_API std::tuple<at::Tensor, at::Tensor, at::Tensor> batch_norm_train_backward(
    const at::Tensor& grad_output, const at::Tensor& input, const at::Tensor& gamma,
    const at::Tensor& mean, const at::Tensor& var, double epsilon = 1e-5,
    const std::optional<at::Tensor>& grad_mean = {},
    const std::optional<at::Tensor>& grad_var = {});

}  // namespace opkiln
