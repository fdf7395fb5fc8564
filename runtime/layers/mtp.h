// A head for multi-token prediction (MTP), as Qwen 3.5 has one: a further block, which reads a
// token beside the model's state for the token before it, and predicts the next.
//
// It is called with the model's weights and then its own, and with caches of its own alone.
#pragma once

#include "runtime/layers/transformer.h"

namespace opkiln::runtime {

class MtpHead : public Network {
 public:
  // `loader` has declared the model's weights. Unless the block has an embedding, a last norm or an
  // output matrix of its own, it takes the model's.
  MtpHead(Loader& loader, const llm::Config& of_model, Block block, const Embedding& embedding,
          const Head& head);

  // From `pass.previous_states`. The result stands for the model's states in the next call.
  at::Tensor states(const Pass& pass, const at::Tensor& tokens) const override;
  at::Tensor logits(const Pass& pass, const at::Tensor& states) const override;
  // Stores the keys and values of tokens that the model has read, and computes nothing else.
  void follow(const Pass& pass, const at::Tensor& tokens, const at::Tensor& states) const;

 private:
  at::Tensor input(const Pass& pass, const at::Tensor& tokens, const at::Tensor& previous) const;

  Block block_;
  Embedding embedding_;
  Head head_;
  RmsNorm token_norm_;
  RmsNorm state_norm_;
  Linear projection_;
  RmsNorm own_norm_;
  std::optional<Linear> own_output_;
  Weight delay_;
  StatePlace last_state_;
};

}  // namespace opkiln::runtime
