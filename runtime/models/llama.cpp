// Llama 1 to 3, and the families that files name so: Mistral 7B, Mixtral, SmolLM and others. The
// text of Mistral 3 (Ministral, Devstral) is a Llama whose queries grow with their position.

#include "runtime/layers/transformer.h"

namespace opkiln::runtime {

std::unique_ptr<Network> make_llama(Loader& loader) {
  Settings& settings = loader.settings;
  // The converter orders the rows of Q and K so that the pairs that rotate are neighbours.
  TransformerOptions options{.rope = {.is_interleaved = true}};
  // Mistral's window is that of every layer.
  if (const int64_t window = settings.count("attention.sliding_window", 0); window > 0)
    options.attention.window = window;
  if (settings.count("expert_count", 0) > 0) options.experts = ExpertOptions();
  if (settings.architecture() == "mistral3")
    options.temperature = settings.number("attention.temperature_scale", 0);
  if (options.temperature != 0)
    options.temperature_length = settings.count("rope.scaling.original_context_length");
  return std::make_unique<Transformer>(loader, options);
}

}  // namespace opkiln::runtime
