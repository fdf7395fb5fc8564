// Llama 1 to 3, and the families that files name so: Mistral 7B, Mixtral, SmolLM and others.

#include "runtime/layers/transformer.h"

namespace opkiln::runtime {

std::unique_ptr<Network> make_llama(Loader& loader) {
  // The converter orders the rows of Q and K so that the pairs that rotate are neighbours.
  TransformerOptions options{.has_interleaved_rope = true};
  // Mistral's window is that of every layer.
  if (const int64_t window = loader.settings.count("attention.sliding_window", 0); window > 0)
    options.attention.window = window;
  if (loader.settings.count("expert_count", 0) > 0) options.experts = MoeOptions();
  return std::make_unique<Transformer>(loader, options);
}

}  // namespace opkiln::runtime
