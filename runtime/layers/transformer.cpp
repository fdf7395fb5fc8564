#include "runtime/layers/transformer.h"

#include <opkiln/gguf.h>

namespace opkiln::runtime {
namespace {

llm::Config read_config(Settings& settings) {
  settings.expect("expert_count", 0, "is a mixture of experts");
  settings.expect("attention.causal", 1, "attends in both directions");
  settings.expect("pooling_type", 0, "pools its tokens into an embedding");
  settings.ignore({"vocab_size", "expert_used_count", "expert_group_count",
                   "expert_group_used_count", "tensor_data_layout",
                   "attention.layer_norm_epsilon"});
  llm::Config config{.architecture = settings.architecture(),
                     .layers = settings.count("block_count"),
                     .context = settings.count("context_length"),
                     .width = settings.count("embedding_length"),
                     .hidden = settings.count("feed_forward_length"),
                     .heads = settings.count("attention.head_count"),
                     .epsilon = settings.number("attention.layer_norm_rms_epsilon")};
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
  config = read_config(settings);
  const StoredTensor& table = settings.use("token_embd.weight", {config.vocabulary, config.width});
  embedding_.emplace(loader.packed("embedding.weight", {table}), table.type);

  const Rope rope(loader, config.head_dim, config.context, options.has_interleaved_rope);
  config.rope_base = rope.base;
  config.rope_scale = rope.scale;
  config.has_interleaved_rope = rope.is_interleaved;
  config.window = options.attention.window;
  for (int layer = 0; layer < config.layers; ++layer) {
    blocks_.push_back({{loader, config, rope, layer, options.attention}, {loader, config, layer}});
    caches.push_back(blocks_.back().attention.cache_shape());
  }

  const std::string norm = settings.use("output_norm.weight", {config.width}).name;
  norm_ = {loader.computed("output_norm", [=](const gguf::File& file) { return file.dense(norm); }),
           config.epsilon};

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
  for (size_t i = 0; i < blocks_.size(); ++i) {
    stream = blocks_[i].attention(pass, stream, pass.caches[2 * i], pass.caches[2 * i + 1]);
    stream = blocks_[i].mlp(pass, stream);
  }
  return norm_(pass, stream);
}

at::Tensor Transformer::logits(const Pass& pass, const at::Tensor& states) const {
  return (*head_)(pass, states);
}

}  // namespace opkiln::runtime
