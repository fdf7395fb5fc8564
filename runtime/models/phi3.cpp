// Phi-3 and Phi-4: merged input matrices, and RoPE that may cover part of a head or be LongRoPE.

#include "runtime/layers/transformer.h"

namespace opkiln::runtime {

std::unique_ptr<Network> make_phi3(Loader& loader) {
  TransformerOptions options{.rope = {.may_be_partial = true, .may_be_long = true},
                             .mlp = {.has_merged_gate = true}};
  // The models with a context of 4,096 were trained with a window, which llama.cpp ignores.
  if (const int64_t window = loader.settings.count("attention.sliding_window", 0); window > 0)
    options.attention.window = window;
  return std::make_unique<Transformer>(loader, options);
}

}  // namespace opkiln::runtime
