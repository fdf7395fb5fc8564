#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "kernels/math/gate.h"
#include "ops/checks.h"

namespace opkiln::ops {

// This thread's, as ConstantWeightsGuard sets it.
bool& weights_are_constant();

at::Tensor gguf_dequantize(const at::Tensor& data, int64_t type, at::ScalarType dtype);
at::Tensor gguf_embedding(const at::Tensor& ids, const at::Tensor& data, int64_t type,
                          at::ScalarType dtype);
at::Tensor dequant_gguf_q4k(const at::Tensor& packed, const at::Tensor& scales,
                            const at::Tensor& mins);
at::Tensor dequant_gguf_q4k_batched(const at::Tensor& packed, const at::Tensor& scales,
                                    const at::Tensor& mins, c10::SymInt feat_len);

// In linear.cpp.
kernels::math::Activation activation_named(Operator op, std::string_view name);
at::Tensor gguf_linear(const at::Tensor& x, const at::Tensor& data, int64_t type,
                       const std::optional<at::Tensor>& bias,
                       const std::optional<at::Tensor>& scale,
                       const std::optional<at::Tensor>& residual);
at::Tensor gguf_gated_linear(const at::Tensor& x, const at::Tensor& data, int64_t type,
                             const std::optional<at::Tensor>& bias, std::string_view activation,
                             const std::optional<at::Tensor>& scale);
at::Tensor gguf_normed_linear(const at::Tensor& x, const at::Tensor& norm_weight, double epsilon,
                              at::TensorList data, at::IntArrayRef types,
                              std::optional<at::TensorList> biases, bool gated,
                              std::string_view activation, std::optional<at::TensorList> scales);
// The checks of those two alone.
kernels::math::Activation check_gated_linear(const at::Tensor& x, const at::Tensor& data,
                                             int64_t type, const std::optional<at::Tensor>& bias,
                                             std::string_view activation,
                                             const std::optional<at::Tensor>& scale);
void check_normed_linear(const at::Tensor& x, const at::Tensor& norm_weight, double epsilon,
                         at::TensorList data, at::IntArrayRef types, at::TensorList biases,
                         bool gated, std::string_view activation, at::TensorList scales);
at::Tensor gguf_linear_backward(const at::Tensor& grad_output, const at::Tensor& data, int64_t type,
                                const std::optional<at::Tensor>& scale);

}  // namespace opkiln::ops
