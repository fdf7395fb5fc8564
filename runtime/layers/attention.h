// Grouped-query attention over a paged cache, with its norm before and its residual after.
#pragma once

#include <opkiln/llm/model.h>

#include "runtime/layers/linear.h"
#include "runtime/layers/rope.h"

namespace opkiln::runtime {

struct AttentionOptions {
  bool has_head_norms = false;   // of Q and K
  bool has_output_gate = false;  // whose rows follow each head of Q
  bool has_sinks = false;
  std::optional<int64_t> window;
};

class Attention {
 public:
  Attention(Loader& loader, const llm::Config& config, const Rope& rope, int layer,
            const AttentionOptions& options);

  at::Tensor operator()(const Pass& pass, const at::Tensor& stream) const;

 private:
  int64_t heads_;
  int64_t kv_heads_;
  int64_t head_dim_;
  int64_t padding_;
  Rope rope_;
  AttentionOptions options_;
  NormedLinear qkv_;
  Linear output_;
  RmsNorm q_norm_;
  RmsNorm k_norm_;
  Weight sinks_;
  CachePlace cache_;
};

}  // namespace opkiln::runtime
