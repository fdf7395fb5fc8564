// The text of Gemma 3: five windowed layers to a global one, each kind with its own RoPE, a norm
// after each branch, GeGLU and a scaled embedding. Files hold each norm's weight with its 1 added.

#include <cmath>

#include "runtime/layers/transformer.h"

namespace opkiln::runtime {

std::unique_ptr<Network> make_gemma3(Loader& loader) {
  constexpr const char* kPattern = "attention.sliding_window_pattern";
  Settings& settings = loader.settings;
  TransformerOptions options{
      .attention = {.has_head_norms = true, .has_post_norm = true},
      .is_windowed =
          [&](int layer) {
            const std::optional<double> listed = settings.listed(kPattern, layer);
            return listed ? *listed != 0 : (layer + 1) % settings.count(kPattern, 6) != 0;
          },
      .mlp = {.activation = "gelu_tanh", .post_norm = "post_ffw_norm"},
      .scales_embedding = true,
      .logit_softcap = settings.number("final_logit_softcapping", 0)};
  if (const int64_t window = settings.count("attention.sliding_window", 0); window > 0) {
    options.attention.window = window;
    options.has_window_rope = true;
  }
  settings.ignore({"rope.freq_base_swa"});  // A model with no window may state it.
  // The 27B scales its scores by the width for each head, which is not its head size. No key says
  // so, and llama.cpp too knows that model by its depth.
  if (settings.count("block_count") == 62) {
    options.attention.scale =
        std::sqrt(settings.number("attention.head_count") / settings.number("embedding_length"));
  }
  return std::make_unique<Transformer>(loader, options);
}

}  // namespace opkiln::runtime
