// A gated delta net (arXiv:2412.06464), with its norm before and its residual after.
#pragma once

#include <opkiln/llm/model.h>

#include "runtime/layers/linear.h"

namespace opkiln::runtime {

struct DeltaNetShape {
  // Reads the `ssm.*` keys.
  explicit DeltaNetShape(Settings& settings);

  int64_t keys() const { return key_heads * key_dim; }
  int64_t values() const { return value_heads * value_dim; }
  int64_t channels() const { return 2 * keys() + values(); }  // of the convolution
  // transformers has the value heads of a key head together, and a file has them tiled.
  HeadOrder order_of_values(int64_t first, int64_t size) const {
    return {first, key_heads, value_heads / key_heads, size};
  }

  int64_t conv_width;
  int64_t key_heads;
  int64_t key_dim;
  int64_t value_heads;
  int64_t value_dim;
};

class DeltaNet {
 public:
  DeltaNet(Loader& loader, const llm::Config& config, int layer);

  at::Tensor operator()(const Pass& pass, const at::Tensor& stream) const;

 private:
  DeltaNetShape shape_;
  NormedLinear input_;  // q, k and v, then z, beta and the decay's logit
  Linear output_;
  Weight conv_;
  Weight a_;
  Weight dt_bias_;
  RmsNorm norm_;
  StatePlace conv_state_;
  StatePlace state_;
};

}  // namespace opkiln::runtime
