// The usual decoder-only transformer: an embedding, blocks of attention and an MLP with a norm
// before each, a last norm, and a head that may be the embedding.
#pragma once

#include "runtime/layers/attention.h"
#include "runtime/layers/mlp.h"
#include "runtime/models/network.h"

namespace opkiln::runtime {

struct TransformerOptions {
  bool has_interleaved_rope = false;
  AttentionOptions attention;
};

class Transformer : public Network {
 public:
  Transformer(Loader& loader, const TransformerOptions& options);

  at::Tensor states(const Pass& pass, const at::Tensor& tokens) const override;
  at::Tensor logits(const Pass& pass, const at::Tensor& states) const override;

 private:
  struct Block {
    Attention attention;
    Mlp mlp;
  };

  std::optional<Product> embedding_;
  std::vector<Block> blocks_;
  RmsNorm norm_;
  std::optional<Linear> head_;
};

}  // namespace opkiln::runtime
