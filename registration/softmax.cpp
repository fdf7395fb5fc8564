// Schemas, derivative and public functions of softmax.

#include "ops/softmax.h"

#include <ATen/autocast_mode.h>
#include <opkiln/softmax.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "registration/autograd.h"
#include "registration/library.h"

namespace opkiln {

using at::Tensor;
using registration::call;

Tensor softmax_forward(const Tensor& input, int64_t dim) {
  return call<ops::softmax_forward>("opkiln::softmax_forward", input, dim);
}

Tensor softmax_backward(const Tensor& grad_output, const Tensor& output, int64_t dim) {
  return call<ops::softmax_backward>("opkiln::softmax_backward", grad_output, output, dim);
}

namespace registration {
namespace {

struct Softmax : Derivative<Softmax, softmax_forward> {
  static Tensor forward(AutogradContext* context, const Tensor& input, int64_t dim) {
    Tensor output = compute(input, dim);
    context->save_for_backward({output});
    context->saved_data["dim"] = dim;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {opkiln::softmax_backward(grads[0], context->get_saved_variables()[0],
                                     context->saved_data["dim"].toInt()),
            Tensor()};
  }
};

// As torch's softmax does under CUDA's autocast.
Tensor softmax_in_float32(const Tensor& input, int64_t dim) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastCUDA);
  return opkiln::softmax_forward(at::autocast::cached_cast(at::kFloat, input, at::kCUDA), dim);
}

}  // namespace

void register_softmax(torch::Library& library) {
  define<ops::softmax_forward>(library, "softmax_forward(Tensor input, int dim=-1) -> Tensor",
                               Softmax::kernel());
  library.impl("softmax_forward",
               torch::dispatch(c10::DispatchKey::AutocastCUDA, &softmax_in_float32));
  define<ops::softmax_backward>(
      library, "softmax_backward(Tensor grad_output, Tensor output, int dim=-1) -> Tensor",
      torch::autograd::autogradNotImplementedFallback());
}

}  // namespace registration
}  // namespace opkiln
