// A mixture of experts in the place of an MLP, with its norm before and its residual after.
#pragma once

#include "runtime/layers/expert_lora.h"
#include "runtime/layers/mlp.h"

namespace opkiln::runtime {

struct ExpertOptions {
  const char* activation = "silu";
  bool has_shared_expert = false;  // which every token takes, under a sigmoid gate
  // Whether the router reads a norm of its own, whose weight is its `.scale` over sqrt(width).
  bool has_router_norm = false;
  // Whether down's `.scale` is the router's factor for each expert, and no part of the weight.
  bool has_router_scale = false;
};

class Moe {
 public:
  Moe(Loader& loader, const llm::Config& config, int layer, RmsNorm norm, ExpertOptions options);

  // The residual may be undefined if there is no shared expert.
  at::Tensor operator()(const Pass& pass, const at::Tensor& input, at::Tensor residual) const;
  at::Tensor operator()(const Pass& pass, const at::Tensor& stream) const {
    return (*this)(pass, stream, stream);
  }

 private:
  // What gguf_moe does at once, with the adapters' updates between.
  at::Tensor in_steps(const Pass& pass, const at::Tensor& input, const at::Tensor& residual) const;
  at::Tensor add_shared(const Pass& pass, const at::Tensor& input,
                        const at::Tensor& residual) const;

  RmsNorm norm_;
  const char* activation_;
  int64_t top_k_;
  Product router_;
  Weight router_norm_;
  std::vector<Product> experts_;  // gate, up and down; or the first two as one, and down
  LoraSite router_lora_;
  ExpertLoraSite gate_and_up_lora_;
  ExpertLoraSite down_lora_;

  struct Shared {
    Mlp mlp;
    Weight gate;
    LoraSite gate_lora;
  };
  std::optional<Shared> shared_;
};

}  // namespace opkiln::runtime
