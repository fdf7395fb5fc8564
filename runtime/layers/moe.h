// A mixture of experts in the place of an MLP, with its norm before and its residual after.
#pragma once

#include "runtime/layers/mlp.h"

namespace opkiln::runtime {

struct ExpertOptions {
  const char* activation = "silu";
  bool has_shared_expert = false;  // which every token takes, under a sigmoid gate
  // Whether the router reads a norm of its own, whose weight is its `.scale` over sqrt(width).
  bool has_router_norm = false;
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
  RmsNorm norm_;
  const char* activation_;
  int64_t top_k_;
  Product router_;
  Weight router_norm_;
  std::vector<Product> experts_;  // gate, up and down; or the first two as one, and down
  std::optional<Mlp> shared_;
  Weight shared_gate_;
};

}  // namespace opkiln::runtime
