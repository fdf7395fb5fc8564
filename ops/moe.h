#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>

#include "kernels/math/gate.h"

namespace opkiln::ops {

std::tuple<at::Tensor, at::Tensor> moe_route(const at::Tensor& logits, int64_t top_k,
                                             bool renormalize);

at::Tensor gguf_expert_linear(const at::Tensor& x, const at::Tensor& data, int64_t type,
                              const at::Tensor& ids, const std::optional<at::Tensor>& bias,
                              const std::optional<at::Tensor>& scale);
at::Tensor gguf_expert_linear_backward(const at::Tensor& grad_output, const at::Tensor& data,
                                       int64_t type, const at::Tensor& ids,
                                       const std::optional<at::Tensor>& scale);

at::Tensor gguf_experts(const at::Tensor& x, const at::Tensor& ids, const at::Tensor& weights,
                        at::TensorList data, at::IntArrayRef types,
                        std::optional<at::TensorList> biases, std::string_view activation,
                        std::optional<at::TensorList> scales,
                        const std::optional<at::Tensor>& residual);
// Its checks alone.
kernels::math::Activation check_experts(const at::Tensor& x, const at::Tensor& ids,
                                        const at::Tensor& weights, at::TensorList data,
                                        at::IntArrayRef types, at::TensorList biases,
                                        std::string_view activation, at::TensorList scales,
                                        const std::optional<at::Tensor>& residual);

}  // namespace opkiln::ops
