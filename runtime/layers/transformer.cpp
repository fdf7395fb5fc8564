#include "runtime/layers/transformer.h"

#include <cmath>

#include "runtime/layers/config.h"

namespace opkiln::runtime {
namespace {

constexpr int64_t kMaxMtpBlocks = 64;

}  // namespace

Transformer::Transformer(Loader& loader, const TransformerOptions& options)
    : temperature_(options.temperature), temperature_length_(options.temperature_length) {
  Settings& settings = loader.settings;
  config = read_config(settings, options.experts.has_value());
  if (options.mtp_blocks > 0 && !settings.has_tensor(stored_name(0, "attn_norm.weight")))
    settings.refuse(" has a multi-token prediction head, and not the model that it belongs to");
  if (options.mtp_blocks >= std::min(config.layers, kMaxMtpBlocks))
    settings.refuse(" has ", options.mtp_blocks, " of ", config.layers,
                    " blocks for multi-token prediction");
  for (int64_t left = options.mtp_blocks; left > 0; --left)
    settings.ignore_tensors(stored_name(static_cast<int>(--config.layers), ""));
  embedding_.emplace(loader, "embedding", "token_embd", Shape{config.vocabulary, config.width},
                     options.scales_embedding ? std::sqrt(config.width) : 1);

  const Rope rope = Rope::load(loader, config, options.rope);
  const Rope window_rope =
      options.has_window_rope ? Rope::load_for_windows(loader, config.head_dim) : rope;
  config.window = options.attention.window;
  for (int layer = 0; layer < config.layers; ++layer) {
    AttentionOptions attention = options.attention;
    if (!options.is_windowed(layer)) attention.window.reset();
    using Mixer = decltype(Block::mixer);
    Mixer mixer = options.is_recurrent(layer)
                      ? Mixer(DeltaNet(loader, config, layer))
                      : Mixer(Attention(loader, config, attention.window ? window_rope : rope,
                                        layer, attention));
    const RmsNorm norm = load_norm(loader, layer, options.mlp_norm, config.width, config.epsilon);
    if (options.experts) {
      blocks_.push_back({std::move(mixer), Moe(loader, config, layer, norm, *options.experts)});
    } else {
      blocks_.push_back(
          {std::move(mixer), Mlp(loader, layer, norm, config.width, config.hidden, options.mlp)});
    }
  }
  if (loader.caches.empty()) settings.refuse(" has no layer of attention");
  head_.emplace(loader, config, *embedding_, options.logit_softcap);
}

at::Tensor Transformer::states(const Pass& given, const at::Tensor& tokens) const {
  Pass pass = given;
  if (temperature_ != 0) {
    const at::Tensor steps = pass.batch.positions.div(temperature_length_, "floor").to(at::kFloat);
    pass.batch.query_scales = steps.log1p().mul(temperature_).add(1).view({-1, 1, 1});
  }
  at::Tensor stream = (*embedding_)(pass, tokens);
  const auto apply = [&](const auto& layer) { stream = layer(pass, stream); };
  for (const Block& block : blocks_) {
    std::visit(apply, block.mixer);
    std::visit(apply, block.mlp);
  }
  return head_->states(pass, stream);
}

at::Tensor Transformer::logits(const Pass& pass, const at::Tensor& states) const {
  return head_->logits(pass, states);
}

}  // namespace opkiln::runtime
