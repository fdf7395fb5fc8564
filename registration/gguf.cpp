// Schemas, derivatives, the autocast rule and public functions of the GGUF operators.

#include "ops/gguf/gguf.h"

#include <ATen/ops/cat.h>
#include <opkiln/elementwise.h>
#include <opkiln/gguf.h>
#include <opkiln/norm.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include <utility>

#include "registration/autocast.h"
#include "registration/gguf.h"
#include "registration/library.h"

namespace opkiln {

using at::Tensor;
using registration::call;

ConstantWeightsGuard::ConstantWeightsGuard()
    : was_on_(std::exchange(ops::weights_are_constant(), true)) {}
ConstantWeightsGuard::~ConstantWeightsGuard() { ops::weights_are_constant() = was_on_; }

Tensor gguf_dequantize(const Tensor& data, int64_t type, at::ScalarType dtype) {
  return call<ops::gguf_dequantize>("opkiln::gguf_dequantize", data, type, dtype);
}

Tensor gguf_linear(const Tensor& x, const Tensor& data, int64_t type,
                   const std::optional<Tensor>& bias, const std::optional<Tensor>& scale,
                   const std::optional<Tensor>& residual) {
  return call<ops::gguf_linear>("opkiln::gguf_linear", x, data, type, bias, scale, residual);
}

Tensor gguf_gated_linear(const Tensor& x, const Tensor& data, int64_t type,
                         const std::optional<Tensor>& bias, std::string_view activation,
                         const std::optional<Tensor>& scale) {
  return call<ops::gguf_gated_linear>("opkiln::gguf_gated_linear", x, data, type, bias, activation,
                                      scale);
}

Tensor gguf_normed_linear(const Tensor& x, const Tensor& norm_weight, double epsilon,
                          at::TensorList data, at::IntArrayRef types, at::TensorList biases,
                          bool gated, std::string_view activation, at::TensorList scales) {
  return call<ops::gguf_normed_linear>("opkiln::gguf_normed_linear", x, norm_weight, epsilon, data,
                                       types, std::optional(biases), gated, activation,
                                       std::optional(scales));
}

Tensor gguf_linear_backward(const Tensor& grad_output, const Tensor& data, int64_t type,
                            const std::optional<Tensor>& scale) {
  return call<ops::gguf_linear_backward>("opkiln::gguf_linear_backward", grad_output, data, type,
                                         scale);
}

Tensor gguf_embedding(const Tensor& ids, const Tensor& data, int64_t type, at::ScalarType dtype) {
  return call<ops::gguf_embedding>("opkiln::gguf_embedding", ids, data, type, dtype);
}

Tensor dequant_gguf_q4k(const Tensor& packed, const Tensor& scales, const Tensor& mins) {
  return call<ops::dequant_gguf_q4k>("opkiln::dequant_gguf_q4k", packed, scales, mins);
}

Tensor dequant_gguf_q4k_batched(const Tensor& packed, const Tensor& scales, const Tensor& mins,
                                c10::SymInt feat_len) {
  return call<ops::dequant_gguf_q4k_batched>("opkiln::dequant_gguf_q4k_batched", packed, scales,
                                             mins, std::move(feat_len));
}

namespace registration {

void save_weight(AutogradContext* context, const char* name, const Tensor& dense,
                 const Tensor& data, int64_t type, const std::optional<Tensor>& scale,
                 const Tensor& ids) {
  const Tensor factors = scale.value_or(Tensor());
  TORCH_CHECK(!data.requires_grad() && !factors.requires_grad(), "opkiln::", name, ": ",
              data.requires_grad() ? "data" : "scale",
              " has no gradient, so it must not require one");
  context->save_for_backward(dense.requires_grad() ? variable_list{data, factors, ids}
                                                   : variable_list{{}, {}, ids});
  context->saved_data["type"] = type;
}

Tensor gate_in_steps(const Tensor& gate, const Tensor& up, kernels::math::Activation activation) {
  using enum kernels::math::Activation;
  if (activation == kSilu) return opkiln::silu_mul(gate, up);
  const auto constants = kernels::math::Gate<double>::of(activation);
  const at::ScalarType wide = c10::promoteTypes(gate.scalar_type(), at::kFloat);
  if (activation == kTanhGelu)
    return opkiln::gelu_forward(gate.to(wide), "tanh").mul(up).to(gate.scalar_type());
  const Tensor scaled = gate.to(wide).clamp_max(constants.limit).mul(constants.linear);
  const Tensor shifted = up.to(wide).clamp(-constants.limit, constants.limit).add(constants.shift);
  return opkiln::silu_mul(scaled, shifted).div(constants.linear).to(gate.scalar_type());
}

namespace {

struct GgufLinear : Derivative<GgufLinear, gguf_linear> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& data, int64_t type,
                        const std::optional<Tensor>& bias, const std::optional<Tensor>& scale,
                        const std::optional<Tensor>& residual) {
    save_weight(context, "gguf_linear", x, data, type, scale);
    context->saved_data["has_bias"] = bias.has_value() && bias->defined();
    context->saved_data["is_bias_a_row"] = bias.has_value() && bias->defined() && bias->dim() == 1;
    context->saved_data["has_residual"] = residual.has_value() && residual->defined();
    return compute(x, data, type, bias, scale, residual);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor& grad = grads[0];
    variable_list gradients(6);
    if (context->saved_data["has_residual"].toBool()) gradients[5] = grad;
    if (context->needs_input_grad(0)) {
      const variable_list saved = context->get_saved_variables();
      gradients[0] = opkiln::gguf_linear_backward(grad, saved[0],
                                                  context->saved_data["type"].toInt(), saved[1]);
    }
    // needs_input_grad counts tensors alone.
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      gradients[3] = context->saved_data["is_bias_a_row"].toBool()
                         ? grad.sum_to_size_symint({grad.sym_size(-1)})
                         : grad;
    }
    return gradients;
  }
};

struct GgufLinearBackward : Derivative<GgufLinearBackward, gguf_linear_backward> {
  static Tensor forward(AutogradContext* context, const Tensor& grad_output, const Tensor& data,
                        int64_t type, const std::optional<Tensor>& scale) {
    save_weight(context, "gguf_linear_backward", grad_output, data, type, scale);
    return compute(grad_output, data, type, scale);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    variable_list gradients(4);
    gradients[0] =
        opkiln::gguf_linear(grads[0], saved[0], context->saved_data["type"].toInt(), {}, saved[1]);
    return gradients;
  }
};

// The derivative needs both products, which the fused kernels never store.
Tensor record_gated_linear(const Tensor& x, const Tensor& data, int64_t type,
                           const std::optional<Tensor>& bias, std::string_view activation,
                           const std::optional<Tensor>& scale) {
  if (!involves_autograd(x) && !involves_autograd(data) && !involves_autograd(bias) &&
      !involves_autograd(scale)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return opkiln::gguf_gated_linear(x, data, type, bias, activation, scale);
  }
  const auto gate = ops::check_gated_linear(x, data, type, bias, activation, scale);
  const auto both = opkiln::gguf_linear(x, data, type, bias, scale)
                        .unflatten_symint(-1, {data.sym_size(0) / 2, 2})
                        .unbind(-1);
  return gate_in_steps(both[0], both[1], gate);
}

// Under autograd or autocast the two steps are separate operators, each with its own rules.
Tensor normed_linear_in_steps(const Tensor& x, const Tensor& norm_weight, double epsilon,
                              at::TensorList data, at::IntArrayRef types,
                              std::optional<at::TensorList> given_biases, bool gated,
                              std::string_view activation,
                              std::optional<at::TensorList> given_scales) {
  const at::TensorList biases = given_biases.value_or(at::TensorList());
  const at::TensorList scales = given_scales.value_or(at::TensorList());
  ops::check_normed_linear(x, norm_weight, epsilon, data, types, biases, gated, activation, scales);
  const Tensor normed = opkiln::rms_norm(x, norm_weight, epsilon);
  if (gated)
    return opkiln::gguf_gated_linear(normed, data[0], types[0], nth(biases, 0), activation,
                                     nth(scales, 0));
  std::vector<Tensor> parts;
  for (size_t i = 0; i < data.size(); ++i) {
    parts.push_back(opkiln::gguf_linear(normed, data[i], types[i], nth(biases, i), nth(scales, i)));
  }
  return parts.size() == 1 ? parts[0] : at::cat(parts, -1);
}

Tensor record_normed_linear(const Tensor& x, const Tensor& norm_weight, double epsilon,
                            at::TensorList data, at::IntArrayRef types,
                            std::optional<at::TensorList> given_biases, bool gated,
                            std::string_view activation,
                            std::optional<at::TensorList> given_scales) {
  const at::TensorList biases = given_biases.value_or(at::TensorList());
  const at::TensorList scales = given_scales.value_or(at::TensorList());
  if (involves_autograd(x) || involves_autograd(norm_weight) || involves_autograd(data) ||
      involves_autograd(biases) || involves_autograd(scales)) {
    return normed_linear_in_steps(x, norm_weight, epsilon, data, types, biases, gated, activation,
                                  scales);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return opkiln::gguf_normed_linear(x, norm_weight, epsilon, data, types, biases, gated, activation,
                                    scales);
}

template <c10::DeviceType kDevice>
Tensor gated_in_lower_precision(const Tensor& x, const Tensor& data, int64_t type,
                                const std::optional<Tensor>& bias, std::string_view activation,
                                const std::optional<Tensor>& scale) {
  const LowerPrecision cast(kDevice);
  return opkiln::gguf_gated_linear(cast(x), data, type, cast(bias), activation, scale);
}

// Unquantized data may come as floats, and must not be cast.
template <c10::DeviceType kDevice>
Tensor linear_in_lower_precision(const Tensor& x, const Tensor& data, int64_t type,
                                 const std::optional<Tensor>& bias,
                                 const std::optional<Tensor>& scale,
                                 const std::optional<Tensor>& residual) {
  const LowerPrecision cast(kDevice);
  return opkiln::gguf_linear(cast(x), data, type, cast(bias), scale, cast(residual));
}

// AOTInductor hands an operator the wrong ScalarType, so the two that take one are composites over
// this one, which takes its number.
Tensor dequantize(const std::optional<Tensor>& ids, const Tensor& data, int64_t type,
                  int64_t number) {
  TORCH_CHECK(number >= 0 && number < static_cast<int64_t>(at::ScalarType::Undefined),
              "opkiln::_gguf_expand: no dtype has the number ", number);
  const auto dtype = static_cast<at::ScalarType>(number);
  return ids ? ops::gguf_embedding(*ids, data, type, dtype)
             : ops::gguf_dequantize(data, type, dtype);
}

Tensor dequantize_all(const Tensor& data, int64_t type, at::ScalarType dtype) {
  return call<dequantize>("opkiln::_gguf_expand", std::nullopt, data, type,
                          static_cast<int64_t>(dtype));
}

Tensor dequantize_rows(const Tensor& ids, const Tensor& data, int64_t type, at::ScalarType dtype) {
  return call<dequantize>("opkiln::_gguf_expand", ids, data, type, static_cast<int64_t>(dtype));
}

}  // namespace

void register_gguf(torch::Library& library) {
  using torch::autograd::autogradNotImplementedFallback;
  define<dequantize>(library,
                     "_gguf_expand(Tensor? ids, Tensor data, int type, int dtype) -> Tensor",
                     autogradNotImplementedFallback());
  library.def("gguf_dequantize(Tensor data, int type, ScalarType dtype) -> Tensor",
              TORCH_FN(dequantize_all), {at::Tag::pt2_compliant_tag});
  library.def("gguf_embedding(Tensor ids, Tensor data, int type, ScalarType dtype) -> Tensor",
              TORCH_FN(dequantize_rows), {at::Tag::pt2_compliant_tag});
  define<ops::dequant_gguf_q4k>(
      library, "dequant_gguf_q4k(Tensor packed, Tensor scales, Tensor mins) -> Tensor",
      autogradNotImplementedFallback());
  define<ops::dequant_gguf_q4k_batched>(library,
                                        "dequant_gguf_q4k_batched(Tensor packed, Tensor scales, "
                                        "Tensor mins, SymInt feat_len) -> Tensor",
                                        autogradNotImplementedFallback());

  define<ops::gguf_linear>(library,
                           "gguf_linear(Tensor x, Tensor data, int type, Tensor? bias=None, "
                           "Tensor? scale=None, Tensor? residual=None) -> Tensor",
                           GgufLinear::kernel());
  library.impl("gguf_linear", torch::dispatch(c10::DispatchKey::AutocastCPU,
                                              &linear_in_lower_precision<at::kCPU>));
  library.impl("gguf_linear", torch::dispatch(c10::DispatchKey::AutocastCUDA,
                                              &linear_in_lower_precision<at::kCUDA>));
  define<ops::gguf_gated_linear>(
      library,
      "gguf_gated_linear(Tensor x, Tensor data, int type, Tensor? "
      "bias=None, str activation=\"silu\", Tensor? scale=None) -> Tensor",
      torch::CppFunction(TORCH_FN(record_gated_linear)));
  library.impl("gguf_gated_linear",
               torch::dispatch(c10::DispatchKey::AutocastCPU, &gated_in_lower_precision<at::kCPU>));
  library.impl("gguf_gated_linear", torch::dispatch(c10::DispatchKey::AutocastCUDA,
                                                    &gated_in_lower_precision<at::kCUDA>));
  // AOTInductor passes an empty list as None.
  define<ops::gguf_normed_linear>(
      library,
      "gguf_normed_linear(Tensor x, Tensor norm_weight, float epsilon, Tensor[] data, int[] types, "
      "Tensor[]? biases=None, bool gated=False, str activation=\"silu\", Tensor[]? scales=None) -> "
      "Tensor",
      torch::CppFunction(TORCH_FN(record_normed_linear)));
  for (const auto key : {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA})
    library.impl("gguf_normed_linear", torch::dispatch(key, &normed_linear_in_steps));
  define<ops::gguf_linear_backward>(library,
                                    "gguf_linear_backward(Tensor grad_output, Tensor data, int "
                                    "type, Tensor? scale=None) -> Tensor",
                                    GgufLinearBackward::kernel());
}

}  // namespace registration
}  // namespace opkiln
