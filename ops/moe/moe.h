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
// Of gate, up or down. A list of one has down's alone.
inline std::optional<at::Tensor> scale_of_part(at::TensorList scales, size_t part) {
  return part + scales.size() < 3 ? std::nullopt : std::optional(scales[part + scales.size() - 3]);
}
// Its checks alone.
kernels::math::Activation check_experts(const at::Tensor& x, const at::Tensor& ids,
                                        const at::Tensor& weights, at::TensorList data,
                                        at::IntArrayRef types, at::TensorList biases,
                                        std::string_view activation, at::TensorList scales,
                                        const std::optional<at::Tensor>& residual);

at::Tensor gguf_moe(const at::Tensor& x, const at::Tensor& norm_weight, double epsilon,
                    const at::Tensor& router, int64_t router_type, int64_t top_k,
                    at::TensorList data, at::IntArrayRef types,
                    std::optional<at::TensorList> biases, std::string_view activation,
                    std::optional<at::TensorList> scales, const std::optional<at::Tensor>& residual,
                    const std::optional<at::Tensor>& router_bias,
                    const std::optional<at::Tensor>& router_norm_weight,
                    std::optional<at::TensorList> shared_data, at::OptionalIntArrayRef shared_types,
                    const std::optional<at::Tensor>& shared_gate);

}  // namespace opkiln::ops
