#include "ops/rms_norm.h"

#include <ATen/ops/empty.h>

#include "kernels/norm/rms_norm.h"
#include "ops/backend.h"
#include "ops/checks.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using kernels::norm::RmsMode;
using kernels::norm::Rows;

// Two strides reach the heads of a slice of a wider projection without a copy. `tensor` becomes
// whatever the result points into.
Rows rows_of(Tensor& tensor) {
  if (tensor.stride(-1) != 1) tensor = tensor.contiguous();
  if (tensor.is_contiguous()) return {tensor.const_data_ptr(), 0, 0, tensor.size(-1)};
  if (tensor.dim() == 2) return {tensor.const_data_ptr(), 0, 0, tensor.stride(0)};
  tensor = tensor.flatten(0, -3);
  return {tensor.const_data_ptr(), tensor.size(1), tensor.stride(0), tensor.stride(1)};
}

std::tuple<Tensor, Tensor> normalize(Operator op, RmsMode mode, const Tensor& input, Named other,
                                     const std::optional<Tensor>& given_weight, double epsilon,
                                     const Tensor& scale = {}) {
  check_float_or_double(op, "input", input.scalar_type());
  TORCH_CHECK(input.dim() > 0, op, "input must be [..., features], but has shape []");
  check_alike(op, other, {"input", input});
  Tensor weight = given_weight.value_or(Tensor());
  check_norm_settings(op, {"input", input}, {"weight", weight}, epsilon);
  if (scale.defined()) {
    check_dtype(op, "scale", scale.scalar_type(), {at::kFloat});
    check_same_device(op, {"scale", scale}, {"input", input});
    check_rank(op, "scale", scale, 0, "[]");
  }

  Tensor out = at::empty_symint(input.sym_sizes(), input.options());
  Tensor sum =
      mode == RmsMode::kResidual ? at::empty_symint(input.sym_sizes(), input.options()) : out;
  if (!has_work(out)) return {std::move(out), std::move(sum)};

  Tensor first = input;
  Tensor second = other.tensor;
  const Rows x = rows_of(first);
  if (weight.defined()) weight = aligned_dense(weight);
  run_on(input.device(),
         kernels::norm::RmsParams{
             .dtype = dtype_of(input),
             .mode = mode,
             .rows = input.numel() / input.size(-1),
             .width = input.size(-1),
             .x = x,
             .other = mode == RmsMode::kPlain ? x : rows_of(second),
             .weight = weight.defined() ? weight.const_data_ptr() : nullptr,
             .has_float32_weight = weight.defined() && weight.scalar_type() == at::kFloat,
             .epsilon = epsilon,
             .out = out.mutable_data_ptr(),
             .sum = sum.mutable_data_ptr(),
             .factor = scale.defined() ? scale.const_data_ptr<float>() : nullptr});
  return {std::move(out), std::move(sum)};
}

}  // namespace

void check_norm_settings(Operator op, Named input, Named weight, double epsilon) {
  if (weight.tensor.defined()) {
    check_same_device(op, weight, input);
    check_same_or_float32(op, weight, input);
    const c10::SymInt width = input.tensor.sym_size(-1);
    TORCH_CHECK(have_same_sizes(weight.tensor.sym_sizes(), {width}), op, weight.name,
                " must have shape [", width, "], but has ", weight.tensor.sym_sizes());
  }
  check_not_negative(op, "epsilon", epsilon);
}

Tensor rms_norm(const Tensor& input, const std::optional<Tensor>& weight, double epsilon) {
  return std::get<0>(
      normalize({"rms_norm"}, RmsMode::kPlain, input, {"input", input}, weight, epsilon));
}

std::tuple<Tensor, Tensor> rms_norm_residual(const Tensor& input, const Tensor& residual,
                                             const std::optional<Tensor>& weight, double epsilon) {
  return normalize({"rms_norm_residual"}, RmsMode::kResidual, input, {"residual", residual}, weight,
                   epsilon);
}

Tensor rms_norm_add(const Tensor& input, const Tensor& residual,
                    const std::optional<Tensor>& weight, double epsilon,
                    const std::optional<Tensor>& scale) {
  return std::get<0>(normalize({"rms_norm_add"}, RmsMode::kAdd, input, {"residual", residual},
                               weight, epsilon, scale.value_or(Tensor())));
}

Tensor rms_norm_backward(const Tensor& grad_output, const Tensor& input,
                         const std::optional<Tensor>& weight, double epsilon) {
  return std::get<0>(normalize({"rms_norm_backward"}, RmsMode::kBackward, input,
                               {"grad_output", grad_output}, weight, epsilon));
}

}  // namespace opkiln::ops
