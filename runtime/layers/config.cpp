#include "runtime/layers/config.h"

namespace opkiln::runtime {
namespace {

void read_experts(Settings& settings, llm::Config& config) {
  config.experts = settings.count("expert_count");
  config.experts_per_token = settings.count("expert_used_count");
  if (config.experts_per_token > config.experts)
    settings.refuse(" uses ", config.experts_per_token, " of ", config.experts, " experts");
  if (settings.count("expert_group_count", 1) > 1)
    settings.expect("expert_group_count", 1, "chooses its experts in groups");
  config.expert_hidden = settings.count("expert_feed_forward_length", config.hidden);
}

}  // namespace

llm::Config read_config(Settings& settings, bool has_experts, bool layers_differ) {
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
  const auto of_last_layer = [&](const char* key, std::optional<int64_t> absent) {
    return layers_differ ? settings.layer_count(key, config.layers - 1, absent)
                         : settings.count(key, absent);
  };
  if (has_experts) {
    config.hidden = of_last_layer("feed_forward_length", 0);
    read_experts(settings, config);
  } else {
    settings.expect("expert_count", 0, "is a mixture of experts in a dense architecture");
    config.hidden = of_last_layer("feed_forward_length", {});
  }
  config.kv_heads = of_last_layer("attention.head_count_kv", config.heads);
  config.head_dim = settings.count("attention.key_length", config.width / config.heads);
  settings.expect("attention.value_length", config.head_dim, "has keys and values of two sizes");
  config.vocabulary = settings.tensor("token_embd.weight").shape.at(0);
  if (config.vocabulary == 0) settings.refuse(" has an empty embedding");
  return config;
}

}  // namespace opkiln::runtime
