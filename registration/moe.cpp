// Schemas, derivatives, autocast rules and public functions of the operators of experts.

#include "ops/moe/moe.h"

#include <ATen/ops/embedding_dense_backward.h>
#include <opkiln/moe.h>
#include <opkiln/softmax.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "registration/autocast.h"
#include "registration/gguf.h"
#include "registration/library.h"

namespace opkiln {

using at::Tensor;
using registration::call;

std::tuple<Tensor, Tensor> moe_route(const Tensor& logits, int64_t top_k, bool renormalize) {
  return call<ops::moe_route>("opkiln::moe_route", logits, top_k, renormalize);
}

Tensor gguf_expert_linear(const Tensor& x, const Tensor& data, int64_t type, const Tensor& ids,
                          const std::optional<Tensor>& bias, const std::optional<Tensor>& scale) {
  return call<ops::gguf_expert_linear>("opkiln::gguf_expert_linear", x, data, type, ids, bias,
                                       scale);
}

Tensor gguf_expert_linear_backward(const Tensor& grad_output, const Tensor& data, int64_t type,
                                   const Tensor& ids, const std::optional<Tensor>& scale) {
  return call<ops::gguf_expert_linear_backward>("opkiln::gguf_expert_linear_backward", grad_output,
                                                data, type, ids, scale);
}

Tensor gguf_experts(const Tensor& x, const Tensor& ids, const Tensor& weights, at::TensorList data,
                    at::IntArrayRef types, at::TensorList biases, std::string_view activation,
                    at::TensorList scales, const std::optional<Tensor>& residual) {
  return call<ops::gguf_experts>("opkiln::gguf_experts", x, ids, weights, data, types,
                                 std::optional(biases), activation, std::optional(scales),
                                 residual);
}

Tensor gguf_moe(const Tensor& x, const Tensor& norm_weight, double epsilon, const Tensor& router,
                int64_t router_type, int64_t top_k, at::TensorList data, at::IntArrayRef types,
                const MoeOptions& options) {
  return call<ops::gguf_moe>("opkiln::gguf_moe", x, norm_weight, epsilon, router, router_type,
                             top_k, data, types, std::optional(options.biases), options.activation,
                             std::optional(options.scales), options.residual, options.router_bias,
                             options.router_norm_weight, std::optional(options.shared_data),
                             at::OptionalIntArrayRef(options.shared_types), options.shared_gate);
}

namespace registration {
namespace {

at::ScalarType wide_dtype(const Tensor& tensor) {
  return c10::promoteTypes(tensor.scalar_type(), at::kFloat);
}

struct MoeRoute : Derivative<MoeRoute, moe_route> {
  static variable_list forward(AutogradContext* context, const Tensor& logits, int64_t top_k,
                               bool renormalize) {
    const auto [weights, ids] = compute(logits, top_k, renormalize);
    context->save_for_backward({weights, ids, renormalize ? Tensor() : logits});
    context->saved_data["experts"] = logits.sym_size(1);
    return {weights, ids};
  }

  // That of a softmax, over the chosen experts or over all.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& weights = saved[0];
    const Tensor& logits = saved[2];
    const Tensor terms = grads[0].contiguous().mul(weights);
    const Tensor total = terms.sum(1, /*keepdim=*/true);
    const Tensor zeros =
        weights.new_zeros_symint({weights.sym_size(0), context->saved_data["experts"].toSymInt()});
    if (!logits.defined())
      return {zeros.scatter(1, saved[1], terms.sub(weights.mul(total))), {}, {}};
    const Tensor all = opkiln::softmax_forward(logits.to(weights.scalar_type()), 1);
    return {zeros.scatter(1, saved[1], terms).sub(all.mul(total)), {}, {}};
  }
};

// Each expert's sum of its pairs' rows. Unlike index_add, this adds in a fixed order.
Tensor sums_by_expert(const Tensor& grad, const Tensor& ids, const c10::SymInt& experts) {
  // torch's CUDA kernel would write through a null pointer.
  if (grad.sym_size(2).maybe_as_int() == 0) return grad.new_zeros_symint({experts, 0});
  const Tensor places = ids.add(1).masked_fill(ids.lt(0).logical_or(ids.ge(experts)), 0);
  return at::embedding_dense_backward_symint(grad.to(wide_dtype(grad)), places, experts + 1,
                                             /*padding_idx=*/0, /*scale_grad_by_freq=*/false)
      .slice(0, 1);
}

struct ExpertLinear : Derivative<ExpertLinear, gguf_expert_linear> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& data, int64_t type,
                        const Tensor& ids, const std::optional<Tensor>& bias,
                        const std::optional<Tensor>& scale) {
    save_weight(context, "gguf_expert_linear", x, data, type, scale, ids);
    Tensor out = compute(x, data, type, ids, bias, scale);
    context->saved_data["experts"] = data.sym_size(0);
    context->saved_data["has_bias"] = bias.has_value() && bias->defined();
    context->saved_data["is_x_shared"] = x.dim() == 2;
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    auto& facts = context->saved_data;
    variable_list gradients(6);
    if (context->needs_input_grad(0)) {
      const Tensor each = opkiln::gguf_expert_linear_backward(
          grads[0], saved[0], facts["type"].toInt(), saved[2], saved[1]);
      gradients[0] = facts["is_x_shared"].toBool() ? each.sum(1) : each;
    }
    // needs_input_grad counts tensors alone.
    if (facts["has_bias"].toBool() && context->needs_input_grad(3))
      gradients[4] = sums_by_expert(grads[0], saved[2], facts["experts"].toSymInt());
    return gradients;
  }
};

struct ExpertLinearBackward : Derivative<ExpertLinearBackward, gguf_expert_linear_backward> {
  static Tensor forward(AutogradContext* context, const Tensor& grad_output, const Tensor& data,
                        int64_t type, const Tensor& ids, const std::optional<Tensor>& scale) {
    save_weight(context, "gguf_expert_linear_backward", grad_output, data, type, scale, ids);
    return compute(grad_output, data, type, ids, scale);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    variable_list gradients(5);
    gradients[0] = opkiln::gguf_expert_linear(
        grads[0], saved[0], context->saved_data["type"].toInt(), saved[2], {}, saved[1]);
    return gradients;
  }
};

// The derivative needs the products, so under autograd they are separate operators.
Tensor record_experts(const Tensor& x, const Tensor& ids, const Tensor& weights,
                      at::TensorList data, at::IntArrayRef types,
                      std::optional<at::TensorList> given_biases, std::string_view activation,
                      std::optional<at::TensorList> given_scales,
                      const std::optional<Tensor>& residual) {
  const at::TensorList biases = given_biases.value_or(at::TensorList());
  const at::TensorList scales = given_scales.value_or(at::TensorList());
  if (!involves_autograd(x) && !involves_autograd(weights) && !involves_autograd(data) &&
      !involves_autograd(biases) && !involves_autograd(scales) && !involves_autograd(residual)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return opkiln::gguf_experts(x, ids, weights, data, types, biases, activation, scales, residual);
  }
  const auto gate =
      ops::check_experts(x, ids, weights, data, types, biases, activation, scales, residual);
  const auto product = [&](const Tensor& input, size_t i) {
    return opkiln::gguf_expert_linear(input, data[i], types[i], ids, nth(biases, i),
                                      ops::scale_of_part(scales, i));
  };
  const Tensor gates = product(x, 0);
  const Tensor each = product(gate_in_steps(gates, product(x, 1), gate), 2);
  const Tensor sum = each.mul(weights.to(wide_dtype(x)).unsqueeze(2)).sum(1);
  return (residual && residual->defined() ? sum.add(*residual) : sum).to(x.scalar_type());
}

// Unquantized data may come as floats, and must not be cast.
template <c10::DeviceType kDevice>
Tensor expert_linear_in_lower_precision(const Tensor& x, const Tensor& data, int64_t type,
                                        const Tensor& ids, const std::optional<Tensor>& bias,
                                        const std::optional<Tensor>& scale) {
  const LowerPrecision cast(kDevice);
  return opkiln::gguf_expert_linear(cast(x), data, type, ids, cast(bias), scale);
}

template <c10::DeviceType kDevice>
Tensor experts_in_lower_precision(const Tensor& x, const Tensor& ids, const Tensor& weights,
                                  at::TensorList data, at::IntArrayRef types,
                                  std::optional<at::TensorList> biases, std::string_view activation,
                                  std::optional<at::TensorList> scales,
                                  const std::optional<Tensor>& residual) {
  const LowerPrecision cast(kDevice);
  std::vector<Tensor> narrow_biases = biases.value_or(at::TensorList()).vec();
  for (Tensor& bias : narrow_biases) bias = cast(bias);
  return opkiln::gguf_experts(cast(x), ids, weights.to(wide_dtype(weights)), data, types,
                              narrow_biases, activation, scales.value_or(at::TensorList()),
                              cast(residual));
}

template <c10::DeviceType kDevice>
void add_autocast_rules(torch::Library& library) {
  const c10::DispatchKey key = at::autocast::get_autocast_dispatch_key_from_device_type(kDevice);
  library.impl("gguf_expert_linear",
               torch::dispatch(key, &expert_linear_in_lower_precision<kDevice>));
  library.impl("gguf_experts", torch::dispatch(key, &experts_in_lower_precision<kDevice>));
}

}  // namespace

void register_moe(torch::Library& library) {
  define<ops::moe_route>(
      library,
      "moe_route(Tensor logits, int top_k, bool renormalize=True) -> (Tensor weights, Tensor ids)",
      MoeRoute::kernel());
  define<ops::gguf_expert_linear>(library,
                                  "gguf_expert_linear(Tensor x, Tensor data, int type, Tensor ids, "
                                  "Tensor? bias=None, Tensor? scale=None) -> Tensor",
                                  ExpertLinear::kernel());
  define<ops::gguf_expert_linear_backward>(
      library,
      "gguf_expert_linear_backward(Tensor grad_output, Tensor data, int type, Tensor ids, "
      "Tensor? scale=None) -> Tensor",
      ExpertLinearBackward::kernel());
  define<ops::gguf_experts>(
      library,
      "gguf_experts(Tensor x, Tensor ids, Tensor weights, Tensor[] data, int[] types, "
      "Tensor[]? biases=None, str activation=\"silu\", Tensor[]? scales=None, "
      "Tensor? residual=None) -> Tensor",
      torch::CppFunction(TORCH_FN(record_experts)));
  define<ops::gguf_moe>(
      library,
      "gguf_moe(Tensor x, Tensor norm_weight, float epsilon, Tensor router, int router_type, "
      "int top_k, Tensor[] data, int[] types, Tensor[]? biases=None, str activation=\"silu\", "
      "Tensor[]? scales=None, Tensor? residual=None, Tensor? router_bias=None, "
      "Tensor? router_norm_weight=None, Tensor[]? shared_data=None, int[]? shared_types=None, "
      "Tensor? shared_gate=None) -> Tensor",
      torch::autograd::autogradNotImplementedFallback());
  add_autocast_rules<at::kCPU>(library);
  add_autocast_rules<at::kCUDA>(library);
}

}  // namespace registration
}  // namespace opkiln
