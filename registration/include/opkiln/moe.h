// Mixtures of experts on packed weights, on the CPU. docs/moe.md has the rules.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/export.h>

#include <optional>
#include <string_view>
#include <tuple>

namespace opkiln {

// The weights and the ids of each token's likeliest experts, both [tokens, top_k].
OPKILN_API std::tuple<at::Tensor, at::Tensor> moe_route(const at::Tensor& logits, int64_t top_k,
                                                        bool renormalize = true);

// [tokens, k, rows]: gguf_linear with the experts that `ids` [tokens, k] names. `data` is
// [experts, rows, bytes_per_row], and x is [tokens, columns] or [tokens, k, columns].
OPKILN_API at::Tensor gguf_expert_linear(const at::Tensor& x, const at::Tensor& data, int64_t type,
                                         const at::Tensor& ids,
                                         const std::optional<at::Tensor>& bias = std::nullopt,
                                         const std::optional<at::Tensor>& scale = std::nullopt);

// [tokens, k, columns]: grad_output times each pair's expert.
OPKILN_API at::Tensor gguf_expert_linear_backward(
    const at::Tensor& grad_output, const at::Tensor& data, int64_t type, const at::Tensor& ids,
    const std::optional<at::Tensor>& scale = std::nullopt);

// The weighted sum of each token's experts, which are gated MLPs, plus the residual. The lists
// have gate, up and down.
OPKILN_API at::Tensor gguf_experts(const at::Tensor& x, const at::Tensor& ids,
                                   const at::Tensor& weights, at::TensorList data,
                                   at::IntArrayRef types, at::TensorList biases = {},
                                   std::string_view activation = "silu", at::TensorList scales = {},
                                   const std::optional<at::Tensor>& residual = std::nullopt);

}  // namespace opkiln
