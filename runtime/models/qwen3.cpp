// Qwen3, which normalizes each head of Q and K before RoPE.

#include "runtime/layers/transformer.h"

namespace opkiln::runtime {

std::unique_ptr<Network> make_qwen3(Loader& loader) {
  return std::make_unique<Transformer>(loader,
                                       TransformerOptions{.attention = {.has_head_norms = true}});
}

}  // namespace opkiln::runtime
