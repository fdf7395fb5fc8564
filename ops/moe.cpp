// The operators of a mixture of experts: their checks and shapes.

#include "ops/moe.h"

#include <ATen/ops/empty.h>

#include "kernels/moe/moe.h"
#include "ops/backend.h"
#include "ops/gguf/experts.h"
#include "ops/gguf/gguf.h"

namespace opkiln::ops {
namespace {

using at::Tensor;

constexpr Operator kExperts{"gguf_experts"};

void check_ids(Operator op, const Tensor& ids, Named dense) {
  check_float_or_double(op, dense.name, dense.tensor.scalar_type());
  check_index(op, "ids", ids);
  check_rank(op, "ids", ids, 2, "[tokens, k]");
  check_same_device(op, {"ids", ids}, dense);
  check_on_cpu(op, dense);
}

// `place` is the weight's in the lists of gguf_experts.
WeightPart check_weight(Operator op, Named dense, const Tensor& data, int64_t type,
                        const Tensor& bias, const Tensor& scale, int64_t place = -1) {
  check_rank(op, {"data", place}, data, 3, "[experts, rows, bytes_per_row]");
  check_same_device(op, {{"data", place}, data}, dense);
  WeightPart part{GgufWeight(op, data, type).scaled(op, scale), bias};
  if (!bias.defined()) return part;
  const Named named{{place < 0 ? "bias" : "biases", place}, bias};
  check_same_dtype(op, named, dense);
  check_same_device(op, named, dense);
  TORCH_CHECK(have_same_sizes(bias.sym_sizes(), data.sym_sizes().slice(0, 2)), op, named.name,
              " must be [experts, rows], which is ", data.sym_sizes().slice(0, 2),
              " here, but has shape ", bias.sym_sizes());
  return part;
}

at::SymDimVector pairs_of(const Tensor& ids, c10::SymInt width) {
  return {ids.sym_size(0), ids.sym_size(1), std::move(width)};
}

std::vector<WeightPart> check_mlp(const Tensor& x, const Tensor& ids, const Tensor& weights,
                                  at::TensorList data, at::IntArrayRef types, at::TensorList biases,
                                  at::TensorList scales, const Tensor& residual) {
  const Operator op = kExperts;
  check_ids(op, ids, {"x", x});
  check_same_or_float32(op, {"weights", weights}, {"x", x});
  check_same_device(op, {"weights", weights}, {"x", x});
  check_same_shape(op, {"weights", weights}, {"ids", ids});
  TORCH_CHECK(data.size() == 3 && types.size() == 3 && (biases.empty() || biases.size() == 3) &&
                  (scales.empty() || scales.size() == 3),
              op, "data, types and any biases and scales must each have gate, up and down, but ",
              "their lengths are ", data.size(), ", ", types.size(), ", ", biases.size(), " and ",
              scales.size());
  std::vector<WeightPart> parts;
  parts.reserve(3);
  for (int i = 0; i < 3; ++i) {
    parts.push_back(check_weight(op, {"x", x}, data[i], types[i],
                                 biases.empty() ? Tensor() : biases[i],
                                 scales.empty() ? Tensor() : scales[i], i));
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
  TORCH_CHECK(have_same_sizes(x.sym_sizes(), {ids.sym_size(0), gate[2]}), op,
              "x must be [tokens, width], which is [", ids.sym_size(0), ", ", gate[2],
              "] here, but has shape ", x.sym_sizes());
  if (residual.defined()) check_alike(op, {"residual", residual}, {"x", x});
  return parts;
}

}  // namespace

std::tuple<Tensor, Tensor> moe_route(const Tensor& logits, int64_t top_k, bool renormalize) {
  const Operator op{"moe_route"};
  check_float_or_double(op, "logits", logits.scalar_type());
  check_rank(op, "logits", logits, 2, "[tokens, experts]");
  TORCH_SYM_CHECK(logits.sym_size(1).sym_ge(top_k) & c10::SymBool(top_k > 0), op,
                  "top_k must be from 1 to the ", logits.sym_size(1), " experts, but is ", top_k);
  check_on_cpu(op, {"logits", logits});

  const at::ScalarType wide = c10::promoteTypes(logits.scalar_type(), at::kFloat);
  Tensor weights = at::empty_symint({logits.sym_size(0), top_k}, logits.options().dtype(wide));
  Tensor ids = at::empty_symint(weights.sym_sizes(), logits.options().dtype(at::kLong));
  if (!has_work(weights)) return {weights, ids};
  const Tensor dense = logits.to(wide).contiguous();
  run_cpu(kernels::moe::RouteParams{.dtype = dtype_of(wide),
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
  if (has_work(out)) multiply_experts(out, x, part, ids);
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
  if (has_work(out)) multiply_experts_backward(out, grad_output, weight, ids);
  return out;
}

kernels::math::Activation check_experts(const Tensor& x, const Tensor& ids, const Tensor& weights,
                                        at::TensorList data, at::IntArrayRef types,
                                        at::TensorList biases, std::string_view activation,
                                        at::TensorList scales,
                                        const std::optional<Tensor>& residual) {
  check_mlp(x, ids, weights, data, types, biases, scales, residual.value_or(Tensor()));
  return activation_named(kExperts, activation);
}

Tensor gguf_experts(const Tensor& x, const Tensor& ids, const Tensor& weights, at::TensorList data,
                    at::IntArrayRef types, std::optional<at::TensorList> biases,
                    std::string_view activation, std::optional<at::TensorList> scales,
                    const std::optional<Tensor>& residual) {
  const Tensor added = residual.value_or(Tensor());
  const std::vector<WeightPart> parts =
      check_mlp(x, ids, weights, data, types, biases.value_or(at::TensorList()),
                scales.value_or(at::TensorList()), added);
  const kernels::math::Activation gate = activation_named(kExperts, activation);
  Tensor out = at::empty_symint(x.sym_sizes(), x.options());
  if (has_work(out)) run_experts(out, x, ids, weights, parts, gate, added);
  return out;
}

}  // namespace opkiln::ops
