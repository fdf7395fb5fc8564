// Mixtures of experts on packed weights. docs/moe.md has the rules.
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

struct MoeOptions {
  at::TensorList biases;
  std::string_view activation = "silu";
  at::TensorList scales;
  std::optional<at::Tensor> residual;
  std::optional<at::Tensor> router_bias;
  std::optional<at::Tensor> router_norm_weight;
  // A shared expert: its gate and up in turn, its down, and the router's row for it.
  at::TensorList shared_data;
  at::IntArrayRef shared_types;
  std::optional<at::Tensor> shared_gate;
};

// A whole layer in few launches: the RMS norm of x, the router, moe_route and gguf_experts. It has
// no derivative.
OPKILN_API at::Tensor gguf_moe(const at::Tensor& x, const at::Tensor& norm_weight, double epsilon,
                               const at::Tensor& router, int64_t router_type, int64_t top_k,
                               at::TensorList data, at::IntArrayRef types,
                               const MoeOptions& options = {});

}  // namespace opkiln
