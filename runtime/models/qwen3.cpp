// Qwen3, dense or with experts, which normalizes each head of Q and K before RoPE.

#include "runtime/layers/transformer.h"

namespace opkiln::runtime {

std::unique_ptr<Network> make_qwen3(Loader& loader) {
  TransformerOptions options{.attention = {.has_head_norms = true}};
  if (loader.settings.architecture() == "qwen3moe") options.experts = MoeOptions();
  return std::make_unique<Transformer>(loader, options);
}

}  // namespace opkiln::runtime
