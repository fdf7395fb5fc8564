// The operators of a mixture of experts: their checks and shapes.

#include "ops/moe/moe.h"

#include <ATen/ops/empty.h>

#include "kernels/moe/moe.h"
#include "ops/backend.h"
#include "ops/gguf/gguf.h"
#include "ops/moe/experts.h"

namespace opkiln::ops {
namespace {

using at::Tensor;

constexpr Operator kExperts{"gguf_experts"};

void check_ids(Operator op, const Tensor& ids, Named dense) {
  check_float_or_double(op, dense.name, dense.tensor.scalar_type());
  check_index(op, "ids", ids);
  check_rank(op, "ids", ids, 2, "[tokens, k]");
  check_same_device(op, {"ids", ids}, dense);
  check_count(op, "the number of ids", ids.sym_numel());
}

// `place` is the weight's in the lists of gguf_experts.
WeightPart check_weight(Operator op, Named dense, const Tensor& data, int64_t type,
                        const Tensor& bias, const Tensor& scale, int64_t place = -1) {
  check_rank(op, {"data", place}, data, 3, "[experts, rows, bytes_per_row]");
  check_same_device(op, {{"data", place}, data}, dense);
  WeightPart part{GgufWeight(op, data, type).scaled(op, scale), bias};
  for (const c10::SymInt& size : {data.sym_size(0), data.sym_size(1), part.weight.columns()})
    check_count(op, "each size of the experts", size);
  if (!bias.defined()) return part;
  const Named named{{place < 0 ? "bias" : "biases", place}, bias};
  check_same_dtype(op, named, dense);
  check_same_device(op, named, dense);
  TORCH_CHECK(have_same_sizes(bias.sym_sizes(), data.sym_sizes().slice(0, 2)), op, named.name,
              " must be [experts, rows], which is ", data.sym_sizes().slice(0, 2),
              " here, but has shape ", bias.sym_sizes());
  return part;
}

at::SymDimVector pairs_of(const Tensor& ids, const c10::SymInt& width) {
  return {ids.sym_size(0), ids.sym_size(1), width};
}

void check_routing(const Tensor& x, const Tensor& ids, const Tensor& weights) {
  const Operator op = kExperts;
  check_ids(op, ids, {"x", x});
  check_same_or_float32(op, {"weights", weights}, {"x", x});
  check_same_device(op, {"weights", weights}, {"x", x});
  check_same_shape(op, {"weights", weights}, {"ids", ids});
  check_rank(op, "x", x, 2, "[tokens, width]");
  TORCH_SYM_CHECK(ids.sym_size(0).sym_eq(x.sym_size(0)), op, "ids must have a row for each of the ",
                  x.sym_size(0), " tokens of x, but has shape ", ids.sym_sizes());
}

}  // namespace

void check_top_k(Operator op, int64_t top_k, const c10::SymInt& experts) {
  TORCH_SYM_CHECK(experts.sym_ge(top_k) & c10::SymBool(top_k > 0), op,
                  "top_k must be from 1 to the ", experts, " experts, but is ", top_k);
}

ExpertLayer check_layer(Operator op, const Tensor& x, at::TensorList data, at::IntArrayRef types,
                        at::TensorList biases, std::string_view activation, at::TensorList scales,
                        const Tensor& residual) {
  check_rank(op, "x", x, 2, "[tokens, width]");
  TORCH_CHECK(data.size() == 3 && types.size() == 3 && (biases.empty() || biases.size() == 3) &&
                  (scales.size() <= 1 || scales.size() == 3),
              op, "data, types and any biases and scales must each have gate, up and down, but ",
              "their lengths are ", data.size(), ", ", types.size(), ", ", biases.size(), " and ",
              scales.size());
  std::vector<WeightPart> parts;
  parts.reserve(3);
  for (int i = 0; i < 3; ++i) {
    parts.push_back(check_weight(op, {"x", x}, data[i], types[i],
                                 biases.empty() ? Tensor() : biases[i],
                                 scale_of_part(scales, i).value_or(Tensor()), i));
  }
  const auto shape_of = [&](int i) {
    return at::SymDimVector{data[i].sym_size(0), data[i].sym_size(1), parts[i].weight.columns()};
  };
  const at::SymDimVector gate = shape_of(0);
  TORCH_CHECK(have_same_sizes(shape_of(1), gate) &&
                  have_same_sizes(shape_of(2), {gate[0], gate[2], gate[1]}),
              op, "gate and up must hold [experts, hidden, width] values and down ",
              "[experts, width, hidden], but they hold ", c10::SymIntArrayRef(gate), ", ",
              c10::SymIntArrayRef(shape_of(1)), " and ", c10::SymIntArrayRef(shape_of(2)));
  TORCH_CHECK(have_same_sizes({x.sym_size(1)}, {gate[2]}), op,
              "x must be [tokens, width], which is [", x.sym_size(0), ", ", gate[2],
              "] here, but has shape ", x.sym_sizes());
  if (residual.defined()) check_alike(op, {"residual", residual}, {"x", x});
  return {std::move(parts), activation_named(op, activation), residual};
}

std::tuple<Tensor, Tensor> moe_route(const Tensor& logits, int64_t top_k, bool renormalize) {
  const Operator op{"moe_route"};
  check_float_or_double(op, "logits", logits.scalar_type());
  check_rank(op, "logits", logits, 2, "[tokens, experts]");
  check_top_k(op, top_k, logits.sym_size(1));
  check_count(op, "the number of experts", logits.sym_size(1));

  const at::ScalarType wide = c10::promoteTypes(logits.scalar_type(), at::kFloat);
  Tensor weights = at::empty_symint({logits.sym_size(0), top_k}, logits.options().dtype(wide));
  Tensor ids = at::empty_symint(weights.sym_sizes(), logits.options().dtype(at::kLong));
  if (!has_work(weights)) return {weights, ids};
  const Tensor dense = logits.to(wide).contiguous();
  run_on(logits.device(), kernels::moe::RouteParams{.dtype = dtype_of(wide),
                                                    .logits = dense.const_data_ptr(),
                                                    .tokens = dense.size(0),
                                                    .experts = dense.size(1),
                                                    .top_k = top_k,
                                                    .renormalize = renormalize,
                                                    .weights = weights.mutable_data_ptr(),
                                                    .ids = ids.mutable_data_ptr<int64_t>()});
  return {weights, ids};
}

Tensor gguf_expert_linear(const Tensor& x, const Tensor& data, int64_t type, const Tensor& ids,
                          const std::optional<Tensor>& bias, const std::optional<Tensor>& scale) {
  const Operator op{"gguf_expert_linear"};
  check_ids(op, ids, {"x", x});
  const WeightPart part =
      check_weight(op, {"x", x}, data, type, bias.value_or(Tensor()), scale.value_or(Tensor()));
  const at::SymDimVector each = pairs_of(ids, part.weight.columns());
  TORCH_CHECK(x.dim() == 2 ? have_same_sizes(x.sym_sizes(), {each[0], each[2]})
                           : have_same_sizes(x.sym_sizes(), each),
              op, "x must be [tokens, columns] or [tokens, k, columns], which is ",
              c10::SymIntArrayRef(each), " here, but has shape ", x.sym_sizes());

  Tensor out = at::empty_symint(pairs_of(ids, data.sym_size(1)), x.options());
  if (has_work(out)) backend_for(x).multiply(out, x, part, ids);
  return out;
}

Tensor gguf_expert_linear_backward(const Tensor& grad_output, const Tensor& data, int64_t type,
                                   const Tensor& ids, const std::optional<Tensor>& scale) {
  const Operator op{"gguf_expert_linear_backward"};
  const Named grad{"grad_output", grad_output};
  check_ids(op, ids, grad);
  const GgufWeight weight = check_weight(op, grad, data, type, {}, scale.value_or(Tensor())).weight;
  const at::SymDimVector expected = pairs_of(ids, data.sym_size(1));
  TORCH_CHECK(have_same_sizes(grad_output.sym_sizes(), expected), op,
              "grad_output must be [tokens, k, rows], which is ", c10::SymIntArrayRef(expected),
              " here, but has shape ", grad_output.sym_sizes());

  Tensor out = at::empty_symint(pairs_of(ids, weight.columns()), grad_output.options());
  if (has_work(out)) backend_for(out).multiply_backward(out, grad_output, weight, ids);
  return out;
}

kernels::math::Activation check_experts(const Tensor& x, const Tensor& ids, const Tensor& weights,
                                        at::TensorList data, at::IntArrayRef types,
                                        at::TensorList biases, std::string_view activation,
                                        at::TensorList scales,
                                        const std::optional<Tensor>& residual) {
  check_routing(x, ids, weights);
  return check_layer(kExperts, x, data, types, biases, activation, scales,
                     residual.value_or(Tensor()))
      .activation;
}

Tensor gguf_experts(const Tensor& x, const Tensor& ids, const Tensor& weights, at::TensorList data,
                    at::IntArrayRef types, std::optional<at::TensorList> biases,
                    std::string_view activation, std::optional<at::TensorList> scales,
                    const std::optional<Tensor>& residual) {
  check_routing(x, ids, weights);
  const ExpertLayer layer =
      check_layer(kExperts, x, data, types, biases.value_or(at::TensorList()), activation,
                  scales.value_or(at::TensorList()), residual.value_or(Tensor()));
  Tensor out = at::empty_symint(x.sym_sizes(), x.options());
  if (has_work(out))
    backend_for(x).run_layer(out, x, {.ids = ids, .weights = weights, .top_k = ids.size(1)}, layer);
  return out;
}

}  // namespace opkiln::ops
