#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace opkiln::ops {

at::Tensor rms_norm(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                    double epsilon);
std::tuple<at::Tensor, at::Tensor> rms_norm_residual(const at::Tensor& input,
                                                     const at::Tensor& residual,
                                                     const std::optional<at::Tensor>& weight,
                                                     double epsilon);
at::Tensor rms_norm_backward(const at::Tensor& grad_output, const at::Tensor& input,
                             const std::optional<at::Tensor>& weight, double epsilon);

}  // namespace opkiln::ops
