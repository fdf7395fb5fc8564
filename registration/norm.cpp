// Schemas, derivatives and public functions of the normalizations.

#include <ATen/OpMathType.h>
#include <ATen/ops/zeros_like.h>
#include <opkiln/elementwise.h>
#include <opkiln/norm.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "ops/batch_norm.h"
#include "ops/rms_norm.h"
#include "registration/autograd.h"
#include "registration/library.h"

namespace opkiln {

using at::Tensor;
using ops::ThreeTensors;
using registration::call;

Tensor rms_norm(const Tensor& input, const std::optional<Tensor>& weight, double epsilon) {
  return call<ops::rms_norm>("opkiln::rms_norm", input, weight, epsilon);
}

std::tuple<Tensor, Tensor> rms_norm_residual(const Tensor& input, const Tensor& residual,
                                             const std::optional<Tensor>& weight, double epsilon) {
  return call<ops::rms_norm_residual>("opkiln::rms_norm_residual", input, residual, weight,
                                      epsilon);
}

Tensor rms_norm_add(const Tensor& input, const Tensor& residual,
                    const std::optional<Tensor>& weight, double epsilon,
                    const std::optional<Tensor>& scale, const std::optional<Tensor>& other,
                    const std::optional<Tensor>& input_weight,
                    const std::optional<Tensor>& other_weight) {
  return call<ops::rms_norm_add>("opkiln::rms_norm_add", input, residual, weight, epsilon, scale,
                                 other, input_weight, other_weight);
}

Tensor rms_norm_backward(const Tensor& grad_output, const Tensor& input,
                         const std::optional<Tensor>& weight, double epsilon) {
  return call<ops::rms_norm_backward>("opkiln::rms_norm_backward", grad_output, input, weight,
                                      epsilon);
}

Tensor batch_norm_forward(const Tensor& input, const Tensor& gamma, const Tensor& beta,
                          const Tensor& running_mean, const Tensor& running_var, double epsilon) {
  return call<ops::batch_norm_forward>("opkiln::batch_norm_forward", input, gamma, beta,
                                       running_mean, running_var, epsilon);
}

ThreeTensors batch_norm_backward(const Tensor& grad_output, const Tensor& input,
                                 const Tensor& gamma, const Tensor& mean, const Tensor& var,
                                 double epsilon) {
  return call<ops::batch_norm_backward>("opkiln::batch_norm_backward", grad_output, input, gamma,
                                        mean, var, epsilon);
}

ThreeTensors batch_norm_train(const Tensor& input, const Tensor& gamma, const Tensor& beta,
                              double epsilon) {
  return call<ops::batch_norm_train>("opkiln::batch_norm_train", input, gamma, beta, epsilon);
}

ThreeTensors batch_norm_train_backward(const Tensor& grad_output, const Tensor& input,
                                       const Tensor& gamma, const Tensor& mean, const Tensor& var,
                                       double epsilon, const std::optional<Tensor>& grad_mean,
                                       const std::optional<Tensor>& grad_var) {
  return call<ops::batch_norm_train_backward>("opkiln::batch_norm_train_backward", grad_output,
                                              input, gamma, mean, var, epsilon, grad_mean,
                                              grad_var);
}

namespace registration {
namespace {

std::optional<Tensor> if_defined(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

void save_rms_norm(AutogradContext* context, const Tensor& x, const std::optional<Tensor>& weight,
                   double epsilon) {
  context->save_for_backward({x, weight.value_or(Tensor())});
  context->saved_data["epsilon"] = epsilon;
}

// The gradients of what was normalized and of the weight, which is tensor number `weight_place`.
std::pair<Tensor, Tensor> rms_norm_gradients(AutogradContext* context, const Tensor& grad,
                                             size_t weight_place) {
  const variable_list saved = context->get_saved_variables();
  const Tensor& x = saved[0];
  const double epsilon = context->saved_data["epsilon"].toDouble();
  Tensor grad_weight;
  if (saved[1].defined() && context->needs_input_grad(weight_place)) {
    const Tensor terms = opkiln::vector_mul(grad, opkiln::rms_norm(x, {}, epsilon));
    grad_weight = terms.unsqueeze(0).flatten(0, -2).sum(0, /*keepdim=*/false,
                                                        at::toOpMathType(x.scalar_type()));
  }
  return {opkiln::rms_norm_backward(grad, x, if_defined(saved[1]), epsilon), grad_weight};
}

struct RmsNorm : Derivative<RmsNorm, rms_norm> {
  static Tensor forward(AutogradContext* context, const Tensor& input,
                        const std::optional<Tensor>& weight, double epsilon) {
    save_rms_norm(context, input, weight, epsilon);
    return compute(input, weight, epsilon);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [grad_input, grad_weight] = rms_norm_gradients(context, grads[0], 1);
    return {grad_input, grad_weight, Tensor()};
  }
};

struct RmsNormResidual : Derivative<RmsNormResidual, rms_norm_residual> {
  static variable_list forward(AutogradContext* context, const Tensor& input,
                               const Tensor& residual, const std::optional<Tensor>& weight,
                               double epsilon) {
    const auto [out, sum] = compute(input, residual, weight, epsilon);
    save_rms_norm(context, sum, weight, epsilon);
    return {out, sum};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [through_norm, grad_weight] = rms_norm_gradients(context, grads[0], 2);
    const Tensor grad_sum = opkiln::vector_add(through_norm, grads[1]);
    return {grad_sum, grad_sum, grad_weight, Tensor()};
  }
};

struct BatchNorm : Derivative<BatchNorm, batch_norm_forward> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& gamma,
                        const Tensor& beta, const Tensor& mean, const Tensor& var, double epsilon) {
    context->save_for_backward({input, gamma, mean, var});
    context->saved_data["epsilon"] = epsilon;
    return compute(input, gamma, beta, mean, var, epsilon);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& gamma = saved[1];
    const Tensor& var = saved[3];
    const double epsilon = context->saved_data["epsilon"].toDouble();
    const auto [grad_input, grad_gamma, grad_beta] =
        opkiln::batch_norm_backward(grads[0], saved[0], gamma, saved[2], var, epsilon);
    variable_list result{grad_input, grad_gamma, grad_beta, Tensor(), Tensor(), Tensor()};
    if (context->needs_input_grad(3) || context->needs_input_grad(4)) {
      const Tensor widened = var.to(grad_gamma.scalar_type()).add(epsilon);
      result[3] = grad_beta.mul(gamma).mul(widened.rsqrt()).neg();
      result[4] = grad_gamma.mul(gamma).div(widened).mul(-0.5);
    }
    return result;
  }
};

struct BatchNormTrain : Derivative<BatchNormTrain, batch_norm_train> {
  static variable_list forward(AutogradContext* context, const Tensor& input, const Tensor& gamma,
                               const Tensor& beta, double epsilon) {
    const auto [out, mean, var] = compute(input, gamma, beta, epsilon);
    context->save_for_backward({input, gamma, mean, var});
    context->saved_data["epsilon"] = epsilon;
    context->set_materialize_grads(false);  // The statistics rarely have any.
    return {out, mean, var};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto [grad_input, grad_gamma, grad_beta] = opkiln::batch_norm_train_backward(
        grads[0].defined() ? grads[0] : at::zeros_like(saved[0]), saved[0], saved[1], saved[2],
        saved[3], context->saved_data["epsilon"].toDouble(), if_defined(grads[1]),
        if_defined(grads[2]));
    return {grad_input, grad_gamma, grad_beta, Tensor()};
  }
};

}  // namespace

void register_norm(torch::Library& library) {
  using torch::autograd::autogradNotImplementedFallback;
  define<ops::rms_norm>(
      library, "rms_norm(Tensor input, Tensor? weight=None, float epsilon=1e-06) -> Tensor",
      RmsNorm::kernel());
  define<ops::rms_norm_residual>(
      library,
      "rms_norm_residual(Tensor input, Tensor residual, Tensor? weight=None, "
      "float epsilon=1e-06) -> (Tensor out, Tensor sum)",
      RmsNormResidual::kernel());
  define<ops::rms_norm_add>(
      library,
      "rms_norm_add(Tensor input, Tensor residual, Tensor? weight=None, float epsilon=1e-06, "
      "Tensor? scale=None, Tensor? other=None, Tensor? input_weight=None, "
      "Tensor? other_weight=None) -> Tensor",
      autogradNotImplementedFallback());
  define<ops::rms_norm_backward>(
      library,
      "rms_norm_backward(Tensor grad_output, Tensor input, Tensor? weight=None, "
      "float epsilon=1e-06) -> Tensor",
      autogradNotImplementedFallback());

  define<ops::batch_norm_forward>(
      library,
      "batch_norm_forward(Tensor input, Tensor gamma, Tensor beta, Tensor running_mean, "
      "Tensor running_var, float epsilon=1e-05) -> Tensor",
      BatchNorm::kernel());
  define<ops::batch_norm_backward>(
      library,
      "batch_norm_backward(Tensor grad_output, Tensor input, Tensor gamma, Tensor mean, "
      "Tensor var, float epsilon=1e-05) -> (Tensor grad_input, Tensor grad_gamma, Tensor "
      "grad_beta)",
      autogradNotImplementedFallback());
  define<ops::batch_norm_train>(library,
                                "batch_norm_train(Tensor input, Tensor gamma, Tensor beta, "
                                "float epsilon=1e-05) -> (Tensor out, Tensor mean, Tensor var)",
                                BatchNormTrain::kernel());
  define<ops::batch_norm_train_backward>(
      library,
      "batch_norm_train_backward(Tensor grad_output, Tensor input, Tensor gamma, Tensor mean, "
      "Tensor var, float epsilon=1e-05, Tensor? grad_mean=None, Tensor? grad_var=None) "
      "-> (Tensor grad_input, Tensor grad_gamma, Tensor grad_beta)",
      autogradNotImplementedFallback());
}

}  // namespace registration
}  // namespace opkiln
