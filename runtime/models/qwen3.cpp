// Qwen3 and the text of Qwen3-VL, dense or with experts. Each head of Q and K is normalized before
// RoPE.

#include "runtime/layers/transformer.h"

namespace opkiln::runtime {

std::unique_ptr<Network> make_qwen3(Loader& loader) {
  Settings& settings = loader.settings;
  TransformerOptions options{.attention = {.has_head_norms = true}};
  if (settings.architecture().ends_with("moe")) options.experts = ExpertOptions();
  if (settings.architecture().starts_with("qwen3vl")) {
    check_rope_sections(settings);
    settings.ignore({"n_deepstack_layers"});  // They add the features of images.
  }
  return std::make_unique<Transformer>(loader, options);
}

}  // namespace opkiln::runtime
