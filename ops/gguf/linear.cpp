// The operators that multiply by a GGUF weight: their checks and shapes.

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "ops/backend.h"
#include "ops/elementwise.h"
#include "ops/gguf/gemm.h"
#include "ops/gguf/gguf.h"
#include "ops/rms_norm.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using kernels::math::Activation;

Tensor as_rows(const Tensor& tensor) {
  return tensor.dim() == 2 ? tensor : tensor.reshape({-1, tensor.size(-1)});
}

GgufWeight check_operands(Operator op, Named dense, const Tensor& data, int64_t type,
                          const std::optional<Tensor>& scale) {
  check_float_or_double(op, dense.name, dense.tensor.scalar_type());
  TORCH_CHECK(dense.tensor.dim() > 0, op, dense.name, " must be [..., features], but has shape []");
  check_rank(op, "data", data, 2, "[rows, bytes_per_row]");
  check_same_device(op, {"data", data}, dense);
  return GgufWeight(op, data, type).scaled(op, scale);
}

GgufWeight check_linear(Operator op, const Tensor& x, const Tensor& data, int64_t type,
                        const std::optional<Tensor>& scale) {
  GgufWeight weight = check_operands(op, {"x", x}, data, type, scale);
  TORCH_SYM_CHECK(x.sym_size(-1).sym_eq(weight.columns()), op, "x must end in the ",
                  weight.columns(), " values of a ", weight.layout().name,
                  " row of data, but has shape ", x.sym_sizes());
  return weight;
}

at::SymDimVector shape_with_width(const Tensor& like, c10::SymInt width) {
  at::SymDimVector shape(like.sym_sizes().begin(), like.sym_sizes().end());
  shape.back() = std::move(width);
  return shape;
}

Tensor empty_with_width(const Tensor& like, c10::SymInt width) {
  return at::empty_symint(shape_with_width(like, std::move(width)), like.options());
}

// With the leading dimensions of x. An operator's result must not be a view.
Tensor shaped_like(const Tensor& x, Tensor rows) {
  if (x.dim() != 2) rows.resize__symint(shape_with_width(x, rows.size(1)));
  return rows;
}

void check_bias(Operator op, Named bias, const Tensor& x, const Tensor& data, bool may_be_whole) {
  check_same_dtype(op, bias, {"x", x});
  check_same_device(op, bias, {"x", x});
  const at::SymDimVector whole = shape_with_width(x, data.sym_size(0));
  const bool is_whole = may_be_whole && bias.tensor.dim() != 1;
  TORCH_CHECK(
      have_same_sizes(bias.tensor.sym_sizes(), is_whole ? whole : data.sym_sizes().slice(0, 1)), op,
      bias.name, " must have one value for each of the ", data.sym_size(0), " rows of data",
      may_be_whole ? ", or the result's shape" : "", ", but has shape ", bias.tensor.sym_sizes());
}

void check_pairs(Operator op, const Tensor& data) {
  TORCH_SYM_CHECK((data.sym_size(0) % 2).sym_eq(0), op,
                  "data must have the rows of gate and up in turn, but has ", data.sym_size(0),
                  " rows");
}

WeightPart check_gated(Operator op, const Tensor& x, const Tensor& data, int64_t type,
                       const std::optional<Tensor>& bias, const std::optional<Tensor>& scale) {
  WeightPart part{check_linear(op, x, data, type, scale), bias.value_or(Tensor())};
  check_pairs(op, data);
  if (part.bias.defined()) check_bias(op, {"bias", part.bias}, x, data, /*may_be_whole=*/false);
  return part;
}

MaybeGate check_normed_gate(bool gated, std::string_view name) {
  const Operator op{"gguf_normed_linear"};
  const Activation activation = activation_named(op, name);
  TORCH_CHECK(gated || activation == Activation::kSilu, op, "an activation needs gated=True");
  return gated ? MaybeGate(activation) : std::nullopt;
}

// The result where there is nothing to multiply.
Tensor from_bias_alone(const Tensor& x, const c10::SymInt& width, const Tensor& bias,
                       MaybeGate gate) {
  Tensor out = empty_with_width(x, width);
  if (!bias.defined()) return out.zero_();
  return out.copy_(gate ? apply_gate(bias.slice(0, 0, {}, 2), bias.slice(0, 1, {}, 2), *gate)
                        : bias);
}

std::vector<WeightPart> check_parts(const Tensor& x, const Tensor& norm_weight, double epsilon,
                                    at::TensorList data, at::IntArrayRef types,
                                    at::TensorList biases, bool gated, at::TensorList scales) {
  const Operator op{"gguf_normed_linear"};
  TORCH_CHECK(
      !data.empty() && types.size() == data.size() &&
          (biases.empty() || biases.size() == data.size()),
      op,
      "data needs at least one part, and types and any biases one for each, but their lengths are ",
      data.size(), ", ", types.size(), " and ", biases.size());
  TORCH_CHECK(scales.empty() || scales.size() == data.size(), op,
              "any scales need one for each of the ", data.size(), " parts of data, but there are ",
              scales.size());
  std::vector<WeightPart> parts;
  for (size_t i = 0; i < data.size(); ++i) {
    // The dispatcher, which would undo a lazy negation, does not look into an optional list.
    parts.push_back({check_linear(op, x, data[i], types[i], scales.empty() ? Tensor() : scales[i]),
                     biases.empty() ? Tensor() : biases[i].resolve_neg()});
    if (!biases.empty()) check_bias(op, {"bias", biases[i]}, x, data[i], /*may_be_whole=*/false);
  }
  check_norm_settings(op, {"x", x}, {"norm_weight", norm_weight}, epsilon);
  if (gated) {
    TORCH_CHECK(data.size() == 1, op, "a gated product takes one part of data, but got ",
                data.size());
    check_pairs(op, data[0]);
  }
  return parts;
}

}  // namespace

Activation activation_named(Operator op, std::string_view name) {
  if (name == "gelu_tanh") return Activation::kTanhGelu;
  if (name == "clamped_swiglu") return Activation::kClampedSwiglu;
  TORCH_CHECK(name == "silu", op,
              R"(activation must be "silu", "gelu_tanh" or "clamped_swiglu", but is ")", name, '"');
  return Activation::kSilu;
}

Tensor gguf_linear(const Tensor& x, const Tensor& data, int64_t type,
                   const std::optional<Tensor>& bias, const std::optional<Tensor>& scale,
                   const std::optional<Tensor>& given_residual) {
  const Operator op{"gguf_linear"};
  const GgufWeight weight = check_linear(op, x, data, type, scale);
  Tensor added = bias.value_or(Tensor());
  Tensor residual = given_residual.value_or(Tensor());
  if (added.defined()) check_bias(op, {"bias", added}, x, data, /*may_be_whole=*/true);

  Tensor out = empty_with_width(x, data.sym_size(0));
  if (residual.defined()) {
    check_same_dtype(op, {"residual", residual}, {"x", x});
    check_same_device(op, {"residual", residual}, {"x", x});
    TORCH_CHECK(have_same_sizes(residual.sym_sizes(), out.sym_sizes()), op,
                "residual must have the result's shape ", out.sym_sizes(), ", but has shape ",
                residual.sym_sizes());
  }
  if (!has_work(out)) return out;
  if (!added.defined()) std::swap(added, residual);
  if (x.size(-1) == 0) {
    if (!added.defined()) return out.zero_();
    return residual.defined() ? out.copy_(added).add_(residual) : out.copy_(added);
  }
  if (added.defined() && added.dim() > 1) added = as_rows(added);
  residual.defined()
      ? multiply(as_rows(out), as_rows(x), weight, added, as_rows(residual).contiguous())
      : multiply(as_rows(out), as_rows(x), weight, added);
  return out;
}

Activation check_gated_linear(const Tensor& x, const Tensor& data, int64_t type,
                              const std::optional<Tensor>& bias, std::string_view activation,
                              const std::optional<Tensor>& scale) {
  const Operator op{"gguf_gated_linear"};
  check_gated(op, x, data, type, bias, scale);
  return activation_named(op, activation);
}

Tensor gguf_gated_linear(const Tensor& x, const Tensor& data, int64_t type,
                         const std::optional<Tensor>& bias, std::string_view activation,
                         const std::optional<Tensor>& scale) {
  const Operator op{"gguf_gated_linear"};
  const WeightPart part = check_gated(op, x, data, type, bias, scale);
  const Activation gate = activation_named(op, activation);
  if (x.is_meta()) return empty_with_width(x, data.sym_size(0) / 2);
  if (x.numel() == 0 || data.numel() == 0)
    return from_bias_alone(x, data.size(0) / 2, part.bias, gate);
  return shaped_like(x, multiply_gated(as_rows(x), part, gate));
}

void check_normed_linear(const Tensor& x, const Tensor& norm_weight, double epsilon,
                         at::TensorList data, at::IntArrayRef types, at::TensorList biases,
                         bool gated, std::string_view activation, at::TensorList scales) {
  check_parts(x, norm_weight, epsilon, data, types, biases, gated, scales);
  check_normed_gate(gated, activation);
}

Tensor gguf_normed_linear(const Tensor& x, const Tensor& norm_weight, double epsilon,
                          at::TensorList data, at::IntArrayRef types,
                          std::optional<at::TensorList> given_biases, bool gated,
                          std::string_view activation, std::optional<at::TensorList> scales) {
  const at::TensorList biases = given_biases.value_or(at::TensorList());
  std::vector<WeightPart> parts = check_parts(x, norm_weight, epsilon, data, types, biases, gated,
                                              scales.value_or(at::TensorList()));
  const MaybeGate gate = check_normed_gate(gated, activation);
  c10::SymInt width = 0;
  for (const Tensor& part : data) width += part.sym_size(0);
  if (gated) width /= 2;
  if (x.is_meta()) return empty_with_width(x, width);
  if (x.numel() == 0 || width == 0)
    return from_bias_alone(x, width, biases.empty() ? Tensor() : at::cat(biases), gate);
  std::erase_if(parts, [](const WeightPart& part) { return part.weight.data().size(0) == 0; });
  return shaped_like(x, multiply_normed(as_rows(x), norm_weight, epsilon, parts, gate));
}

Tensor gguf_linear_backward(const Tensor& grad_output, const Tensor& data, int64_t type,
                            const std::optional<Tensor>& scale) {
  const Operator op{"gguf_linear_backward"};
  const GgufWeight weight = check_operands(op, {"grad_output", grad_output}, data, type, scale);
  TORCH_SYM_CHECK(grad_output.sym_size(-1).sym_eq(data.sym_size(0)), op,
                  "grad_output must end in the ", data.sym_size(0), " rows of data, but has shape ",
                  grad_output.sym_sizes());

  Tensor out = empty_with_width(grad_output, weight.columns());
  if (!has_work(out)) return out;
  if (data.size(0) == 0) return out.zero_();
  multiply_backward(as_rows(out), as_rows(grad_output), weight);
  return out;
}

}  // namespace opkiln::ops
