#include "runtime/layers/transformer.h"

#include <opkiln/gguf.h>

namespace opkiln::runtime {
namespace {

constexpr int64_t kMaxMtpBlocks = 64;

void read_experts(Settings& settings, llm::Config& config) {
  config.experts = settings.count("expert_count");
  config.experts_per_token = settings.count("expert_used_count");
  if (config.experts_per_token > config.experts)
    settings.refuse(" uses ", config.experts_per_token, " of ", config.experts, " experts");
  if (settings.count("expert_group_count", 1) > 1)
    settings.expect("expert_group_count", 1, "chooses its experts in groups");
  config.hidden = settings.count("feed_forward_length", 0);
  config.expert_hidden = settings.count("expert_feed_forward_length", config.hidden);
}

llm::Config read_config(Settings& settings, bool has_experts) {
  settings.expect("attention.causal", 1, "attends in both directions");
  settings.expect("pooling_type", 0, "pools its tokens into an embedding");
  settings.ignore({"vocab_size", "expert_used_count", "expert_group_count",
                   "expert_group_used_count", "tensor_data_layout",
                   "attention.layer_norm_epsilon"});
  llm::Config config{.architecture = settings.architecture(),
                     .layers = settings.count("block_count"),
                     .context = settings.count("context_length"),
                     .width = settings.count("embedding_length"),
                     .heads = settings.count("attention.head_count"),
                     .epsilon = settings.number("attention.layer_norm_rms_epsilon")};
  if (has_experts) {
    read_experts(settings, config);
  } else {
    settings.expect("expert_count", 0, "is a mixture of experts in a dense architecture");
    config.hidden = settings.count("feed_forward_length");
  }
  config.kv_heads = settings.count("attention.head_count_kv", config.heads);
  config.head_dim = settings.count("attention.key_length", config.width / config.heads);
  settings.expect("attention.value_length", config.head_dim, "has keys and values of two sizes");
  config.vocabulary = settings.tensor("token_embd.weight").shape.at(0);
  if (config.vocabulary == 0) settings.refuse(" has an empty embedding");
  return config;
}

}  // namespace

Transformer::Transformer(Loader& loader, const TransformerOptions& options) {
  Settings& settings = loader.settings;
  config = read_config(settings, options.experts.has_value());
  if (options.mtp_blocks > 0 && !settings.has_tensor(stored_name(0, "attn_norm.weight")))
    settings.refuse(" has a multi-token prediction head, and not the model that it belongs to");
  if (options.mtp_blocks >= std::min(config.layers, kMaxMtpBlocks))
    settings.refuse(" has ", options.mtp_blocks, " of ", config.layers,
                    " blocks for multi-token prediction");
  for (int64_t left = options.mtp_blocks; left > 0; --left)
    settings.ignore_tensors(stored_name(static_cast<int>(--config.layers), ""));
  const StoredTensor& table = settings.use("token_embd.weight", {config.vocabulary, config.width});
  embedding_.emplace(loader.packed("embedding.weight", {table}), table.type);

  const int64_t rotated = options.rotated_dims > 0 ? options.rotated_dims : config.head_dim;
  if (options.rotated_dims % 2 != 0 || rotated > config.head_dim)
    settings.refuse(" rotates ", rotated, " of a head's ", config.head_dim, " values");
  const Rope rope(loader, rotated, config.context, options.has_interleaved_rope,
                  options.rounds_yarn_ramp);
  config.rope_base = rope.base;
  config.rope_scale = rope.scale;
  config.has_interleaved_rope = rope.is_interleaved;
  config.window = options.attention.window;
  for (int layer = 0; layer < config.layers; ++layer) {
    AttentionOptions attention = options.attention;
    if (!options.is_windowed(layer)) attention.window.reset();
    using Mixer = decltype(Block::mixer);
    Mixer mixer = options.is_recurrent(layer)
                      ? Mixer(DeltaNet(loader, config, layer))
                      : Mixer(Attention(loader, config, rope, layer, attention));
    const RmsNorm norm = load_norm(loader, layer, options.mlp_norm, config.width, config.epsilon);
    if (options.experts) {
      blocks_.push_back({std::move(mixer), Moe(loader, config, layer, norm, *options.experts)});
    } else {
      blocks_.push_back({std::move(mixer), Mlp(loader, layer, norm, config.width, config.hidden)});
    }
  }
  if (loader.caches.empty()) settings.refuse(" has no layer of attention");

  norm_ = {loader.floats("output_norm", "output_norm.weight", {config.width}), config.epsilon};

  if (settings.has_tensor("output.weight")) {
    head_.emplace(loader, "head", Matrix(loader, "output", config.vocabulary, config.width));
    return;
  }
  Product tied = *embedding_;
  if (settings.has_tensor("output.bias"))
    tied.bias = loader.bias("head.bias", {settings.use("output.bias", {config.vocabulary})});
  head_.emplace(tied, LoraSite(loader, {Matrix({"output.weight", table.type, table.shape})}));
}

at::Tensor Transformer::states(const Pass& pass, const at::Tensor& tokens) const {
  at::Tensor stream =
      gguf_embedding(tokens, pass[embedding_->weight], embedding_->type, pass.dtype);
  const auto apply = [&](const auto& layer) { stream = layer(pass, stream); };
  for (const Block& block : blocks_) {
    std::visit(apply, block.mixer);
    std::visit(apply, block.mlp);
  }
  return norm_(pass, stream);
}

at::Tensor Transformer::logits(const Pass& pass, const at::Tensor& states) const {
  return (*head_)(pass, states);
}

}  // namespace opkiln::runtime
