// Schemas, derivatives and public functions of the elementwise operators.
//
// A backward is written with operators that have derivatives of their own, which is all that a
// second derivative needs.

#include "ops/elementwise.h"

#include <ATen/ops/zeros_like.h>
#include <opkiln/elementwise.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "registration/autograd.h"
#include "registration/library.h"

namespace opkiln {

using at::Tensor;
using registration::call;

Tensor vector_add(const Tensor& a, const Tensor& b) {
  return call<ops::vector_add>("opkiln::vector_add", a, b);
}

Tensor vector_mul(const Tensor& a, const Tensor& b) {
  return call<ops::vector_mul>("opkiln::vector_mul", a, b);
}

Tensor relu_forward(const Tensor& input) {
  return call<ops::relu_forward>("opkiln::relu_forward", input);
}

Tensor relu_backward(const Tensor& grad_output, const Tensor& input) {
  return call<ops::relu_backward>("opkiln::relu_backward", grad_output, input);
}

Tensor sigmoid_forward(const Tensor& input) {
  return call<ops::sigmoid_forward>("opkiln::sigmoid_forward", input);
}

Tensor sigmoid_backward(const Tensor& grad_output, const Tensor& output) {
  return call<ops::sigmoid_backward>("opkiln::sigmoid_backward", grad_output, output);
}

Tensor gelu_forward(const Tensor& input, std::string_view approximate) {
  return call<ops::gelu_forward>("opkiln::gelu_forward", input, approximate);
}

Tensor gelu_backward(const Tensor& grad_output, const Tensor& input, std::string_view approximate) {
  return call<ops::gelu_backward>("opkiln::gelu_backward", grad_output, input, approximate);
}

Tensor gelu_double_backward(const Tensor& grad_output, const Tensor& input,
                            std::string_view approximate) {
  return call<ops::gelu_double_backward>("opkiln::gelu_double_backward", grad_output, input,
                                         approximate);
}

Tensor silu_mul(const Tensor& gate, const Tensor& up) {
  return call<ops::silu_mul>("opkiln::silu_mul", gate, up);
}

Tensor silu_backward(const Tensor& grad_output, const Tensor& input) {
  return call<ops::silu_backward>("opkiln::silu_backward", grad_output, input);
}

namespace registration {
namespace {

// The engine itself sums a gradient over broadcast dimensions and casts it to the input's dtype.
struct VectorAdd : Derivative<VectorAdd, vector_add> {
  static Tensor forward(AutogradContext* /*context*/, const Tensor& a, const Tensor& b) {
    return compute(a, b);
  }

  static variable_list backward(AutogradContext* /*context*/, const variable_list& grads) {
    return {grads[0], grads[0]};
  }
};

struct VectorMul : Derivative<VectorMul, vector_mul> {
  static Tensor forward(AutogradContext* context, const Tensor& a, const Tensor& b) {
    save_each_for_the_other(context, a, b);
    return compute(a, b);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    return {context->needs_input_grad(0) ? opkiln::vector_mul(grads[0], saved[1]) : Tensor(),
            context->needs_input_grad(1) ? opkiln::vector_mul(grads[0], saved[0]) : Tensor()};
  }
};

struct Relu : Derivative<Relu, relu_forward> {
  // The output is positive where the input is, and the next layer keeps it alive anyway.
  static Tensor forward(AutogradContext* context, const Tensor& input) {
    Tensor output = compute(input);
    context->save_for_backward({output});
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {opkiln::relu_backward(grads[0], context->get_saved_variables()[0])};
  }
};

struct ReluBackward : Derivative<ReluBackward, relu_backward> {
  static Tensor forward(AutogradContext* context, const Tensor& grad_output, const Tensor& input) {
    context->save_for_backward({input});
    return compute(grad_output, input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor input = context->get_saved_variables()[0];
    return {context->needs_input_grad(0) ? opkiln::relu_backward(grads[0], input) : Tensor(),
            context->needs_input_grad(1) ? at::zeros_like(input) : Tensor()};
  }
};

struct Sigmoid : Derivative<Sigmoid, sigmoid_forward> {
  static Tensor forward(AutogradContext* context, const Tensor& input) {
    Tensor output = compute(input);
    context->save_for_backward({output});
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {opkiln::sigmoid_backward(grads[0], context->get_saved_variables()[0])};
  }
};

struct SigmoidBackward : Derivative<SigmoidBackward, sigmoid_backward> {
  static Tensor forward(AutogradContext* context, const Tensor& grad_output, const Tensor& output) {
    context->save_for_backward({grad_output, output});
    return compute(grad_output, output);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& grad_output = saved[0];
    const Tensor& output = saved[1];
    return {
        context->needs_input_grad(0) ? opkiln::sigmoid_backward(grads[0], output) : Tensor(),
        context->needs_input_grad(1)
            ? opkiln::vector_mul(opkiln::vector_mul(grads[0], grad_output), output.mul(-2).add(1))
            : Tensor()};
  }
};

struct Gelu : Derivative<Gelu, gelu_forward> {
  static Tensor forward(AutogradContext* context, const Tensor& input,
                        std::string_view approximate) {
    context->save_for_backward({input});
    context->saved_data["approximate"] = approximate;
    return compute(input, approximate);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor input = context->get_saved_variables()[0];
    const std::string_view approximate = context->saved_data["approximate"].toStringView();
    return {opkiln::gelu_backward(grads[0], input, approximate), Tensor()};
  }
};

struct GeluBackward : Derivative<GeluBackward, gelu_backward> {
  static Tensor forward(AutogradContext* context, const Tensor& grad_output, const Tensor& input,
                        std::string_view approximate) {
    context->save_for_backward({grad_output, input});
    context->saved_data["approximate"] = approximate;
    return compute(grad_output, input, approximate);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& grad_output = saved[0];
    const Tensor& input = saved[1];
    const std::string_view approximate = context->saved_data["approximate"].toStringView();
    return {context->needs_input_grad(0) ? opkiln::gelu_backward(grads[0], input, approximate)
                                         : Tensor(),
            context->needs_input_grad(1)
                ? opkiln::gelu_double_backward(opkiln::vector_mul(grads[0], grad_output), input,
                                               approximate)
                : Tensor(),
            Tensor()};
  }
};

struct SiluMul : Derivative<SiluMul, silu_mul> {
  static Tensor forward(AutogradContext* context, const Tensor& gate, const Tensor& up) {
    context->save_for_backward({gate, gate.requires_grad() ? up : Tensor()});
    return compute(gate, up);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    // In two statements, so that the product is freed before the second gradient is made.
    variable_list gradients(2);
    if (context->needs_input_grad(0))
      gradients[0] = opkiln::silu_backward(opkiln::vector_mul(grads[0], saved[1]), saved[0]);
    if (context->needs_input_grad(1)) gradients[1] = opkiln::silu_mul(saved[0], grads[0]);
    return gradients;
  }
};

}  // namespace

void register_elementwise(torch::Library& library) {
  define<ops::vector_add>(library, "vector_add(Tensor a, Tensor b) -> Tensor", VectorAdd::kernel());
  define<ops::vector_mul>(library, "vector_mul(Tensor a, Tensor b) -> Tensor", VectorMul::kernel());

  define<ops::relu_forward>(library, "relu_forward(Tensor input) -> Tensor", Relu::kernel());
  define<ops::relu_backward>(library, "relu_backward(Tensor grad_output, Tensor input) -> Tensor",
                             ReluBackward::kernel());

  define<ops::sigmoid_forward>(library, "sigmoid_forward(Tensor input) -> Tensor",
                               Sigmoid::kernel());
  define<ops::sigmoid_backward>(library,
                                "sigmoid_backward(Tensor grad_output, Tensor output) -> Tensor",
                                SigmoidBackward::kernel());

  define<ops::gelu_forward>(library, "gelu_forward(Tensor input, str approximate='none') -> Tensor",
                            Gelu::kernel());
  define<ops::gelu_backward>(
      library, "gelu_backward(Tensor grad_output, Tensor input, str approximate='none') -> Tensor",
      GeluBackward::kernel());
  define<ops::gelu_double_backward>(
      library,
      "gelu_double_backward(Tensor grad_output, Tensor input, str approximate='none') -> Tensor",
      torch::autograd::autogradNotImplementedFallback());

  define<ops::silu_mul>(library, "silu_mul(Tensor gate, Tensor up) -> Tensor", SiluMul::kernel());
  define<ops::silu_backward>(library, "silu_backward(Tensor grad_output, Tensor input) -> Tensor",
                             torch::autograd::autogradNotImplementedFallback());
}

}  // namespace registration
}  // namespace opkiln
