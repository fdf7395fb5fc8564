#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

#include "ops/checks.h"

namespace opkiln::ops {

// The weight may be undefined.
void check_norm_settings(Operator op, Named input, Named weight, double epsilon);

at::Tensor rms_norm(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                    double epsilon);
std::tuple<at::Tensor, at::Tensor> rms_norm_residual(const at::Tensor& input,
                                                     const at::Tensor& residual,
                                                     const std::optional<at::Tensor>& weight,
                                                     double epsilon);
at::Tensor rms_norm_add(const at::Tensor& input, const at::Tensor& residual,
                        const std::optional<at::Tensor>& weight, double epsilon,
                        const std::optional<at::Tensor>& scale = {},
                        const std::optional<at::Tensor>& other = {},
                        const std::optional<at::Tensor>& input_weight = {},
                        const std::optional<at::Tensor>& other_weight = {});
at::Tensor rms_norm_backward(const at::Tensor& grad_output, const at::Tensor& input,
                             const std::optional<at::Tensor>& weight, double epsilon);

}  // namespace opkiln::ops
