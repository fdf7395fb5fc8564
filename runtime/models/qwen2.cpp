// Qwen 1.5 to 2.5. Its Q, K and V have biases, which any matrix takes where the file has them.

#include "runtime/layers/transformer.h"

namespace opkiln::runtime {

std::unique_ptr<Network> make_qwen2(Loader& loader) {
  // Early converters wrote this for every model. No Qwen has parallel branches.
  loader.settings.ignore({"use_parallel_residual"});
  return std::make_unique<Transformer>(loader, TransformerOptions{});
}

}  // namespace opkiln::runtime
