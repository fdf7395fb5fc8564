// Schema, derivative and public function of the loss of a packed head.

#include "ops/gguf/cross_entropy.h"

#include <opkiln/gguf.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "registration/autograd.h"
#include "registration/library.h"

namespace opkiln {

using at::Tensor;
using registration::call;

Tensor gguf_cross_entropy(const Tensor& x, const Tensor& data, int64_t type, const Tensor& labels,
                          int64_t ignore_index, double softcap) {
  return call<ops::gguf_cross_entropy>("opkiln::gguf_cross_entropy", x, data, type, labels,
                                       ignore_index, softcap);
}

namespace registration {
namespace {

struct CrossEntropy : Derivative<CrossEntropy, opkiln::gguf_cross_entropy> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& data, int64_t type,
                        const Tensor& labels, int64_t ignore_index, double softcap) {
    TORCH_CHECK(!data.requires_grad(),
                "opkiln::gguf_cross_entropy: data has no gradient, so it must not require one");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [losses, gradient] = call<ops::gguf_cross_entropy_with_gradient>(
        "opkiln::_gguf_cross_entropy_with_gradient", x, data, type, labels, ignore_index, softcap);
    context->save_for_backward({gradient});
    return losses;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    // The saved gradient does not know that it depends on x.
    TORCH_CHECK(!at::GradMode::is_enabled(), "opkiln::gguf_cross_entropy has no second derivative");
    variable_list gradients(6);
    gradients[0] = context->get_saved_variables()[0].mul(grads[0].unsqueeze(-1));
    return gradients;
  }
};

}  // namespace

void register_cross_entropy(torch::Library& library) {
  define<ops::gguf_cross_entropy>(library,
                                  "gguf_cross_entropy(Tensor x, Tensor data, int type, Tensor "
                                  "labels, int ignore_index=-100, float softcap=0.) -> Tensor",
                                  CrossEntropy::kernel());
  define<ops::gguf_cross_entropy_with_gradient>(
      library,
      "_gguf_cross_entropy_with_gradient(Tensor x, Tensor data, int type, Tensor labels, "
      "int ignore_index, float softcap) -> (Tensor, Tensor)",
      torch::autograd::autogradNotImplementedFallback());
}

}  // namespace registration
}  // namespace opkiln
