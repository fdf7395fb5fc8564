// Grouped-query attention over a paged cache, with its norm before and its residual after.
#pragma once

#include <opkiln/llm/model.h>

#include "runtime/layers/linear.h"
#include "runtime/layers/rope.h"

namespace opkiln::runtime {

struct AttentionOptions {
  bool has_head_norms = false;  // of Q and K
  std::optional<int64_t> window;
};

class Attention {
 public:
  Attention(Loader& loader, const llm::Config& config, const Rope& rope, int layer,
            const AttentionOptions& options);

  CacheShape cache_shape() const;
  at::Tensor operator()(const Pass& pass, const at::Tensor& stream, const at::Tensor& keys,
                        const at::Tensor& values) const;

 private:
  int64_t heads_;
  int64_t kv_heads_;
  int64_t head_dim_;
  Rope rope_;
  std::optional<int64_t> window_;
  NormedLinear qkv_;
  Linear output_;
  RmsNorm q_norm_;
  RmsNorm k_norm_;
};

}  // namespace opkiln::runtime
