#pragma once

#include <ATen/core/Tensor.h>

namespace opkiln::ops {

at::Tensor lora_add(const at::Tensor& y, const at::Tensor& x, at::TensorList a, at::TensorList b,
                    const std::optional<at::Tensor>& ids,
                    const std::optional<at::Tensor>& norm_weight, double epsilon, bool gated);

}  // namespace opkiln::ops
