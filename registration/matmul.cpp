// Schemas, derivatives, autocast rules and public functions of the matrix products.

#include "ops/matmul.h"

#include <opkiln/matmul.h>

#include "registration/autocast.h"
#include "registration/autograd.h"
#include "registration/library.h"

namespace opkiln {

using at::Tensor;
using registration::call;

Tensor matmul(const Tensor& a, const Tensor& b, bool use_tiled) {
  return call<ops::matmul>("opkiln::matmul", a, b, use_tiled);
}

Tensor batched_matmul(const Tensor& a, const Tensor& b) {
  return call<ops::batched_matmul>("opkiln::batched_matmul", a, b);
}

namespace registration {
namespace {

void save_factors(AutogradContext* context, const Tensor& a, const Tensor& b) {
  save_each_for_the_other(context, a, b);
  // A weight usually comes transposed. Its gradient then does too, and needs no copy to be kept.
  context->saved_data["b_is_transposed"] =
      b.dim() >= 2 && TORCH_GUARD_OR_FALSE(b.sym_stride(-2).sym_lt(b.sym_stride(-1)));
}

template <class Multiply>
variable_list factor_gradients(AutogradContext* context, const Tensor& grad, Multiply multiply) {
  const variable_list saved = context->get_saved_variables();
  const Tensor& a = saved[0];
  const Tensor& b = saved[1];
  variable_list gradients(2);
  if (context->needs_input_grad(0)) gradients[0] = multiply(grad, b.mT());
  if (context->needs_input_grad(1)) {
    gradients[1] = context->saved_data["b_is_transposed"].toBool() ? multiply(grad.mT(), a).mT()
                                                                   : multiply(a.mT(), grad);
  }
  return gradients;
}

struct Matmul : Derivative<Matmul, matmul> {
  static Tensor forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                        bool use_tiled) {
    save_factors(context, a, b);
    context->saved_data["use_tiled"] = use_tiled;
    return compute(a, b, use_tiled);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const bool use_tiled = context->saved_data["use_tiled"].toBool();
    variable_list gradients = factor_gradients(
        context, grads[0],
        [&](const Tensor& a, const Tensor& b) { return opkiln::matmul(a, b, use_tiled); });
    gradients.emplace_back();
    return gradients;
  }
};

struct BatchedMatmul : Derivative<BatchedMatmul, batched_matmul> {
  static Tensor forward(AutogradContext* context, const Tensor& a, const Tensor& b) {
    save_factors(context, a, b);
    return compute(a, b);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return factor_gradients(context, grads[0], batched_matmul);
  }
};

}  // namespace

void register_matmul(torch::Library& library) {
  define<ops::matmul>(library, "matmul(Tensor a, Tensor b, bool use_tiled=True) -> Tensor",
                      Matmul::kernel());
  cast_under_autocast<matmul>(library, "matmul");

  define<ops::batched_matmul>(library, "batched_matmul(Tensor a, Tensor b) -> Tensor",
                              BatchedMatmul::kernel());
  cast_under_autocast<batched_matmul>(library, "batched_matmul");
}

}  // namespace registration
}  // namespace opkiln
