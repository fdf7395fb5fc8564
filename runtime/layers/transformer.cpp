#include "runtime/layers/transformer.h"

#include <cmath>

#include "runtime/layers/config.h"
#include "runtime/layers/mtp.h"

namespace opkiln::runtime {
namespace {

constexpr int64_t kMaxMtpBlocks = 64;

}  // namespace

Transformer::Transformer(Loader& loader, const TransformerOptions& options) : options_(options) {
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

  rope_ = Rope::load(loader, config, options.rope);
  const Rope window_rope =
      options.has_window_rope ? Rope::load_for_windows(loader, config.head_dim) : rope_;
  config.window = options.attention.window;
  for (int layer = 0; layer < config.layers; ++layer) {
    AttentionOptions attention = options.attention;
    if (!options.is_windowed(layer)) attention.window.reset();
    using Mixer = decltype(Block::mixer);
    Mixer mixer = options.is_recurrent(layer)
                      ? Mixer(DeltaNet(loader, config, layer))
                      : Mixer(Attention(loader, config, attention.window ? window_rope : rope_,
                                        layer, attention));
    blocks_.push_back(load_block(loader, layer, std::move(mixer)));
  }
  if (loader.caches.empty()) settings.refuse(" has no layer of attention");
  head_.emplace(loader, config, *embedding_, options.logit_softcap);
}

Block Transformer::load_block(Loader& loader, int layer, decltype(Block::mixer) mixer) const {
  const RmsNorm norm = load_norm(loader, layer, options_.mlp_norm, config.width, config.epsilon);
  if (options_.experts)
    return {std::move(mixer), Moe(loader, config, layer, norm, *options_.experts)};
  return {std::move(mixer), Mlp(loader, layer, norm, config.width, config.hidden, options_.mlp)};
}

std::unique_ptr<Network> Transformer::make_mtp_head(Loader& loader) const {
  if (!options_.takes_mtp_head) return Network::make_mtp_head(loader);
  const int layer = static_cast<int>(config.layers);
  Block block =
      load_block(loader, layer, Attention(loader, config, rope_, layer, options_.attention));
  return std::make_unique<MtpHead>(loader, config, std::move(block), *embedding_, *head_);
}

at::Tensor Block::operator()(const Pass& pass, at::Tensor stream) const {
  const auto apply = [&](const auto& layer) { stream = layer(pass, stream); };
  std::visit(apply, mixer);
  std::visit(apply, mlp);
  return stream;
}

at::Tensor Transformer::states(const Pass& given, const at::Tensor& tokens) const {
  Pass pass = given;
  if (options_.temperature != 0) {
    const at::Tensor steps =
        pass.batch.positions.div(options_.temperature_length, "floor").to(at::kFloat);
    pass.batch.query_scales = steps.log1p().mul(options_.temperature).add(1).view({-1, 1, 1});
  }
  at::Tensor stream = (*embedding_)(pass, tokens);
  for (const Block& block : blocks_) stream = block(pass, std::move(stream));
  return head_->states(pass, stream);
}

at::Tensor Transformer::logits(const Pass& pass, const at::Tensor& states) const {
  return head_->logits(pass, states);
}

}  // namespace opkiln::runtime
