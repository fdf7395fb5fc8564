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
  bool has_value_norm = false;   // with no weight
  bool has_no_v_matrix = false;  // V is then what K's matrix gives
  bool has_post_norm = false;    // of the result
  std::optional<int64_t> window;
  std::optional<double> scale;  // of the scores; 1 / sqrt(head size) by default
  // An earlier layer's, which it reads instead of making keys and values.
  std::optional<CachePlace> shared_cache;
};

class Attention {
 public:
  Attention(Loader& loader, const llm::Config& config, const Rope& rope, int layer,
            const AttentionOptions& options);

  at::Tensor operator()(const Pass& pass, const at::Tensor& stream) const;
  // Its keys and values alone, for a layer with no window.
  void store(const Pass& pass, const at::Tensor& stream) const;
  CachePlace cache() const { return cache_; }

 private:
  struct Heads;

  Heads project(const Pass& pass, const at::Tensor& stream) const;
  // Returns the queries.
  at::Tensor rotate_and_store(const Pass& pass, const Heads& heads, const at::Tensor& slots) const;

  int64_t heads_;
  int64_t head_dim_;
  int64_t padding_;
  Rope rope_;
  AttentionOptions options_;
  std::vector<int64_t> part_heads_;  // of Q, and of K and V if the product has them
  NormedLinear qkv_;
  Linear output_;
  RmsNorm q_norm_;
  RmsNorm k_norm_;
  RmsNorm post_norm_;
  Weight sinks_;
  bool is_windowed_;
  CachePlace cache_;
};

}  // namespace opkiln::runtime
