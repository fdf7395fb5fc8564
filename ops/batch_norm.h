#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace opkiln::ops {

using ThreeTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

at::Tensor batch_norm_forward(const at::Tensor& input, const at::Tensor& gamma,
                              const at::Tensor& beta, const at::Tensor& running_mean,
                              const at::Tensor& running_var, double epsilon);
ThreeTensors batch_norm_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                 const at::Tensor& gamma, const at::Tensor& mean,
                                 const at::Tensor& var, double epsilon);

ThreeTensors batch_norm_train(const at::Tensor& input, const at::Tensor& gamma,
                              const at::Tensor& beta, double epsilon);
ThreeTensors batch_norm_train_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                       const at::Tensor& gamma, const at::Tensor& mean,
                                       const at::Tensor& var, double epsilon,
                                       const std::optional<at::Tensor>& grad_mean,
                                       const std::optional<at::Tensor>& grad_var);

}  // namespace opkiln::ops
