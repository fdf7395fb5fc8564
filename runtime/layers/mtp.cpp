#include "runtime/layers/mtp.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/eye.h>
#include <opkiln/linear_attention.h>

namespace opkiln::runtime {

using at::Tensor;

MtpHead::MtpHead(Loader& loader, const llm::Config& of_model, Block block,
                 const Embedding& embedding, const Head& head)
    : block_(std::move(block)),
      embedding_(embedding),
      head_(head),
      projection_(loader, "mtp.projection",
                  {loader, stored_name(int(of_model.layers), "nextn.eh_proj"), of_model.width,
                   2 * of_model.width}),
      last_state_(loader.state({1, of_model.width})) {
  config = of_model;
  const int layer = static_cast<int>(config.layers);
  const auto has = [&](const std::string& name) {
    return loader.settings.has_tensor(stored_name(layer, name + ".weight"));
  };
  token_norm_ = load_norm(loader, layer, "nextn.enorm", config.width, config.epsilon);
  state_norm_ = load_norm(loader, layer, "nextn.hnorm", config.width, config.epsilon);
  if (const char* name = "nextn.shared_head_norm"; has(name))
    own_norm_ = load_norm(loader, layer, name, config.width, config.epsilon);
  if (const char* name = "nextn.embed_tokens"; has(name)) {
    embedding_ = Embedding(loader, "mtp.embedding", stored_name(layer, name),
                           {config.vocabulary, config.width}, 1);
  }
  if (const char* name = "nextn.shared_head_head"; has(name)) {
    own_output_.emplace(loader, "mtp.head",
                        Matrix(loader, stored_name(layer, name), config.vocabulary, config.width));
  }
  // A convolution with the taps 1 and 0 gives each token the state of the one before it. That
  // carries a sequence's last state through chunks, snapshots and rollbacks like any recurrent one.
  delay_ = loader.computed("mtp.delay", [width = config.width](const gguf::File& /*file*/) {
    return at::eye(1, 2, at::kFloat).repeat({width, 1});
  });
}

Tensor MtpHead::input(const Pass& pass, const Tensor& tokens, const Tensor& previous) const {
  return projection_(
      pass, at::cat({token_norm_(pass, embedding_(pass, tokens)), state_norm_(pass, previous)}, 1));
}

Tensor MtpHead::states(const Pass& pass, const Tensor& tokens) const {
  const Tensor stream = block_(pass, input(pass, tokens, pass.previous_states));
  return own_norm_.weight ? own_norm_(pass, stream) : head_.states(pass, stream);
}

Tensor MtpHead::logits(const Pass& pass, const Tensor& states) const {
  return own_output_ ? (*own_output_)(pass, states) : head_.logits(pass, states);
}

void MtpHead::follow(const Pass& pass, const Tensor& tokens, const Tensor& states) const {
  const Tensor previous =
      causal_conv1d(pass[last_state_], pass.batch.by_sequence(states), pass[delay_],
                    pass.batch.slots_of_states(), std::nullopt, "none");
  std::get<Attention>(block_.mixer).store(pass, input(pass, tokens, previous.view_as(states)));
}

}  // namespace opkiln::runtime
