// Schemas, derivative and public functions of max pooling.

#include "ops/pooling.h"

#include <opkiln/pooling.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "registration/autograd.h"
#include "registration/library.h"

namespace opkiln {

using at::Tensor;
using registration::call;

std::tuple<Tensor, Tensor> max_pool2d_forward(const Tensor& input, int64_t kernel_h,
                                              int64_t kernel_w, int64_t stride_h, int64_t stride_w,
                                              int64_t pad_h, int64_t pad_w) {
  return call<ops::max_pool2d_forward>("opkiln::max_pool2d_forward", input, kernel_h, kernel_w,
                                       stride_h, stride_w, pad_h, pad_w);
}

Tensor max_pool2d_backward(const Tensor& grad_output, const Tensor& indices, c10::SymInt height,
                           c10::SymInt width, int64_t kernel_h, int64_t kernel_w, int64_t stride_h,
                           int64_t stride_w, int64_t pad_h, int64_t pad_w) {
  return call<ops::max_pool2d_backward>("opkiln::max_pool2d_backward", grad_output, indices,
                                        std::move(height), std::move(width), kernel_h, kernel_w,
                                        stride_h, stride_w, pad_h, pad_w);
}

namespace registration {
namespace {

// It keeps the indices alone, so the input can be freed.
struct MaxPool : Derivative<MaxPool, max_pool2d_forward> {
  static variable_list forward(AutogradContext* context, const Tensor& input, int64_t kernel_h,
                               int64_t kernel_w, int64_t stride_h, int64_t stride_w, int64_t pad_h,
                               int64_t pad_w) {
    const auto [output, indices] =
        compute(input, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w);
    context->set_materialize_grads(false);  // That of the indices would be a tensor of zeros.
    context->save_for_backward({indices});
    context->saved_data["height"] = input.sym_size(-2);
    context->saved_data["width"] = input.sym_size(-1);
    context->saved_data["window"] =
        std::vector<int64_t>{kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w};
    return {output, indices};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list result(7);
    if (!grads[0].defined()) return result;
    auto& saved = context->saved_data;
    const std::vector<int64_t> window = saved["window"].toIntVector();
    result[0] = opkiln::max_pool2d_backward(grads[0], context->get_saved_variables()[0],
                                            saved["height"].toSymInt(), saved["width"].toSymInt(),
                                            window[0], window[1], window[2], window[3], window[4],
                                            window[5]);
    return result;
  }
};

}  // namespace

void register_pooling(torch::Library& library) {
  define<ops::max_pool2d_forward>(
      library,
      "max_pool2d_forward(Tensor input, int kernel_h, int kernel_w, int stride_h, int stride_w, "
      "int pad_h, int pad_w) -> (Tensor output, Tensor indices)",
      MaxPool::kernel());
  define<ops::max_pool2d_backward>(
      library,
      "max_pool2d_backward(Tensor grad_output, Tensor indices, SymInt height, SymInt width, "
      "int kernel_h, int kernel_w, int stride_h, int stride_w, int pad_h, int pad_w) -> Tensor",
      torch::autograd::autogradNotImplementedFallback());
}

}  // namespace registration
}  // namespace opkiln
