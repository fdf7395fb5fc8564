// The gated delta net's two recurrences, for inference. docs/linear_attention.md has the rules.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/export.h>

#include <optional>
#include <string_view>

namespace opkiln {

// Which rows of a float32 pool each sequence reads and writes.
struct StateSlots {
  at::Tensor slots;  // [batch]; -1 is padding
  // [batch + 1]. Without it, inputs are [batch, length, ...].
  std::optional<at::Tensor> cu_seqlens;
  // [batch]: where to start from if not `slots`, with -1 for zeros.
  std::optional<at::Tensor> initial_slots;
  // [batch, 2]: a slot or -1, which also gets the state after so many of the sequence's tokens.
  std::optional<at::Tensor> checkpoints;
};

// A depthwise convolution with `weight` [channels, width]. `state` is [slots, width - 1, channels].
OPKILN_API at::Tensor causal_conv1d(const at::Tensor& state, const at::Tensor& x,
                                    const at::Tensor& weight, const StateSlots& slots,
                                    const std::optional<at::Tensor>& bias = std::nullopt,
                                    std::string_view activation = "silu");

struct DeltaRuleOptions {
  std::optional<double> scale;
  bool tiled = false;    // value head h has key head h % key_heads, as in a GGUF file
  bool l2_norm = false;  // of q and k
  // With these two, g is a * softplus(g + dt_bias) and beta goes through a sigmoid.
  std::optional<at::Tensor> a;
  std::optional<at::Tensor> dt_bias;
  // With these two, each head's result goes through an RMS norm and is multiplied by silu(z).
  std::optional<at::Tensor> z;
  std::optional<at::Tensor> norm_weight;
  double epsilon = 1e-6;
};

// `state` is [slots, value_heads, value_dim, key_dim], and `g` the logarithm of its decay.
OPKILN_API at::Tensor gated_delta_rule(const at::Tensor& state, const at::Tensor& q,
                                       const at::Tensor& k, const at::Tensor& v,
                                       const at::Tensor& g, const at::Tensor& beta,
                                       const StateSlots& slots,
                                       const DeltaRuleOptions& options = {});

}  // namespace opkiln
