// The text of Qwen 3.5 and its successors. Most layers are gated delta nets. The others attend,
// with a gate on their result and RoPE on part of each head. The MLPs may be experts.

#include "runtime/layers/transformer.h"

namespace opkiln::runtime {

std::unique_ptr<Network> make_qwen35(Loader& loader) {
  Settings& settings = loader.settings;
  check_rope_sections(settings);
  const int64_t interval = settings.count("full_attention_interval", 4);
  const std::vector<double> listed = settings.numbers("attention.recurrent_layers");
  const int64_t blocks = settings.count("block_count");
  if (!listed.empty() && std::ssize(listed) != blocks)
    settings.refuse(" has ", listed.size(), " attention.recurrent_layers for ", blocks, " blocks");
  std::optional<ExpertOptions> experts;
  if (settings.architecture() == "qwen35moe") experts = ExpertOptions{.has_shared_expert = true};
  return std::make_unique<Transformer>(
      loader, TransformerOptions{.rope = {.may_be_partial = true},
                                 .attention = {.has_head_norms = true, .has_output_gate = true},
                                 .is_recurrent =
                                     [&](int layer) {
                                       return listed.empty() ? (layer + 1) % interval != 0
                                                             : listed[layer] != 0;
                                     },
                                 .mlp_norm = "post_attention_norm",
                                 .experts = experts,
                                 .takes_mtp_head = true,
                                 .mtp_blocks = settings.count("nextn_predict_layers", 0)});
}

}  // namespace opkiln::runtime
