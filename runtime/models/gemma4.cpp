// The text of Gemma 4. As in Gemma 3, most layers are windowed, and each branch ends in a norm. The
// global layers have larger heads, and may take V from K's matrix. The 26B has experts beside each
// MLP. E2B and E4B give each layer an embedding of its own, and their late layers make no keys.

#include <opkiln/elementwise.h>
#include <opkiln/norm.h>

#include <cmath>
#include <numbers>

#include "runtime/layers/attention.h"
#include "runtime/layers/config.h"
#include "runtime/layers/embedding.h"
#include "runtime/layers/moe.h"
#include "runtime/models/network.h"

namespace opkiln::runtime {
namespace {

using at::Tensor;

constexpr const char* kGeglu = "gelu_tanh";

Tensor scaled(const Pass& pass, const Tensor& stream, Weight scale) {
  return scale ? stream.mul_(pass[scale]) : stream;
}

// Each token's input to each layer, from its own table and from the stream's first value.
class LayerInputs {
 public:
  LayerInputs(Loader& loader, const llm::Config& config, int64_t size)
      : shape_{config.layers, size},
        table_(loader, "layer_embedding", "per_layer_token_embd",
               {config.vocabulary, config.layers * size}, std::sqrt(size)),
        projection_(loader, "layer_projection",
                    {loader, "per_layer_model_proj", config.layers * size, config.width}),
        // The model divides the projection by sqrt(width), which only the norm's epsilon notices.
        norm_{loader.norm("layer_projection_norm", "per_layer_proj_norm.weight", size),
              config.epsilon * static_cast<double>(config.width)} {}

  // [tokens, layers, size]
  Tensor operator()(const Pass& pass, const Tensor& tokens, const Tensor& stream) const {
    const Tensor projected = norm_(pass, projection_(pass, stream).unflatten(1, shape_));
    return vector_add(projected, table_(pass, tokens).unflatten(1, shape_))
        .mul_(1 / std::numbers::sqrt2);
  }

 private:
  Shape shape_;
  Embedding table_;
  Linear projection_;
  RmsNorm norm_;
};

// The branch that adds a layer's input, under a gate that the stream opens.
class InputBranch {
 public:
  InputBranch(Loader& loader, const llm::Config& config, int layer, int64_t size)
      : gate_(loader, weight_name(layer, "input_gate"),
              {loader, stored_name(layer, "inp_gate"), size, config.width}),
        projection_(loader, weight_name(layer, "input_projection"),
                    {loader, stored_name(layer, "proj"), config.width, size}),
        norm_(load_norm(loader, layer, "post_norm", config.width, config.epsilon)) {}

  Tensor operator()(const Pass& pass, const Tensor& stream, const Tensor& input) const {
    return projection_(pass, apply_gate(gate_(pass, stream), input, kGeglu), norm_, stream);
  }

 private:
  Linear gate_;
  Linear projection_;
  RmsNorm norm_;
};

// The MLP and, if the layer has them, the experts beside it.
class FeedForward {
 public:
  FeedForward(Loader& loader, const llm::Config& config, int layer, bool has_experts)
      : mlp_(loader, layer, load_norm(loader, layer, "ffn_norm", config.width, config.epsilon),
             config.width, loader.settings.layer_count("feed_forward_length", layer),
             {.activation = kGeglu, .post_norm = has_experts ? nullptr : "post_ffw_norm"}) {
    if (!has_experts) return;
    const auto norm = [&](const char* name) {
      return load_norm(loader, layer, name, config.width, config.epsilon);
    };
    mlp_norm_ = norm("post_ffw_norm_1");
    experts_.emplace(
        loader, config, layer, norm("pre_ffw_norm_2"),
        ExpertOptions{.activation = kGeglu, .has_router_norm = true, .has_router_scale = true});
    experts_norm_ = norm("post_ffw_norm_2");
    sum_norm_ = norm("post_ffw_norm");
  }

  Tensor operator()(const Pass& pass, const Tensor& stream, Weight scale) const {
    if (!experts_) return scaled(pass, mlp_(pass, stream), scale);
    const Tensor routed = (*experts_)(pass, stream, {});
    return rms_norm_add(mlp_(pass, stream, {}), stream, pass[sum_norm_.weight], sum_norm_.epsilon,
                        if_defined(scale ? pass[scale].select(0, 0) : Tensor()), routed,
                        pass[mlp_norm_.weight], pass[experts_norm_.weight]);
  }

 private:
  Mlp mlp_;
  RmsNorm mlp_norm_;
  std::optional<Moe> experts_;
  RmsNorm experts_norm_;
  RmsNorm sum_norm_;
};

class Gemma4 : public Network {
 public:
  explicit Gemma4(Loader& loader) {
    Settings& settings = loader.settings;
    config = read_config(settings, settings.count("expert_count", 0) > 0, /*layers_differ=*/true);
    config.window = settings.count("attention.sliding_window");
    if (config.experts == 0) settings.ignore({"expert_feed_forward_length"});
    embedding_.emplace(loader, "embedding", "token_embd", Shape{config.vocabulary, config.width},
                       std::sqrt(config.width));
    const int64_t input_size = settings.count("embedding_length_per_layer_input", 0);
    if (input_size > 0) inputs_.emplace(loader, config, input_size);

    const int64_t window_dim = settings.count("attention.key_length_swa");
    settings.expect("attention.value_length_swa", window_dim, "has keys and values of two sizes");
    Kind global{config.head_dim, Rope::load(loader, config, {})};
    Kind windowed{window_dim, Rope::load_for_windows(loader, window_dim), config.window};
    for (int layer = 0; layer < config.layers; ++layer) {
      const auto is_windowed = settings.listed("attention.sliding_window_pattern", layer);
      if (!is_windowed) settings.refuse(" has no list for gemma4.attention.sliding_window_pattern");
      const bool has_experts =
          config.experts > 0 && settings.has_tensor(stored_name(layer, "ffn_gate_inp.weight"));
      Block& block = blocks_.emplace_back(
          Block{load_attention(loader, layer, *is_windowed != 0 ? windowed : global),
                FeedForward(loader, config, layer, has_experts)});
      if (input_size > 0) block.input.emplace(loader, config, layer, input_size);
      if (const std::string name = stored_name(layer, "layer_output_scale.weight");
          settings.has_tensor(name))
        block.scale = loader.floats(weight_name(layer, "output_scale"), name, {1});
    }
    head_.emplace(loader, config, *embedding_, settings.number("final_logit_softcapping", 0));
  }

  Tensor states(const Pass& pass, const Tensor& tokens) const override {
    Tensor stream = (*embedding_)(pass, tokens);
    const Tensor inputs = inputs_ ? (*inputs_)(pass, tokens, stream) : Tensor();
    for (int64_t layer = 0; layer < config.layers; ++layer) {
      const Block& block = blocks_[layer];
      stream = block.feed_forward(pass, block.attention(pass, stream),
                                  block.input ? Weight() : block.scale);
      if (block.input)
        stream = scaled(pass, (*block.input)(pass, stream, inputs.select(1, layer)), block.scale);
    }
    return head_->states(pass, stream);
  }

  Tensor logits(const Pass& pass, const Tensor& states) const override {
    return head_->logits(pass, states);
  }

 private:
  // Of layer: windowed or global.
  struct Kind {
    int64_t head_dim;
    Rope rope;
    std::optional<int64_t> window;
    std::optional<CachePlace> last_cache;  // which the late layers of the kind read
  };

  struct Block {
    Attention attention;
    FeedForward feed_forward;
    std::optional<InputBranch> input;
    Weight scale;
  };

  Attention load_attention(Loader& loader, int layer, Kind& kind) const {
    Settings& settings = loader.settings;
    llm::Config own = config;
    own.head_dim = kind.head_dim;
    own.kv_heads = settings.layer_count("attention.head_count_kv", layer, config.heads);
    const bool is_late = layer >= config.layers - settings.count("attention.shared_kv_layers", 0);
    if (is_late &&
        !(kind.last_cache && loader.caches[kind.last_cache->index].kv_heads == own.kv_heads))
      settings.refuse(" has no earlier block whose keys block ", layer, " could share");
    Attention attention(
        loader, own, kind.rope, layer,
        {.has_head_norms = true,
         .has_value_norm = true,
         .has_no_v_matrix = !settings.has_tensor(stored_name(layer, "attn_v.weight")),
         .has_post_norm = true,
         .window = kind.window,
         .scale = 1,
         .shared_cache = is_late ? kind.last_cache : std::nullopt});
    kind.last_cache = attention.cache();
    return attention;
  }

  std::optional<Embedding> embedding_;
  std::optional<LayerInputs> inputs_;
  std::vector<Block> blocks_;
  std::optional<Head> head_;
};

}  // namespace

std::unique_ptr<Network> make_gemma4(Loader& loader) { return std::make_unique<Gemma4>(loader); }

}  // namespace opkiln::runtime
