// gpt-oss: experts with a clamped SwiGLU, sinks in attention, and a window on every other layer.

#include "runtime/layers/transformer.h"

namespace opkiln::runtime {

std::unique_ptr<Network> make_gpt_oss(Loader& loader) {
  // Its YaRN was trained with an unrounded ramp, which the first files do not state.
  const TransformerOptions options{
      .rope = {.rounds_yarn_ramp = false},
      .attention = {.has_sinks = true, .window = loader.settings.count("attention.sliding_window")},
      .is_windowed = [](int layer) { return layer % 2 == 0; },
      .mlp_norm = "post_attention_norm",
      .experts = ExpertOptions{.activation = "clamped_swiglu"}};
  return std::make_unique<Transformer>(loader, options);
}

}  // namespace opkiln::runtime
