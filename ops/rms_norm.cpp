#include "ops/rms_norm.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>

#include "kernels/norm/rms_norm.h"
#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/operands.h"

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

void check_operands(Operator op, const Tensor& input, Named other, const Tensor& weight,
                    double epsilon, const Tensor& scale) {
  check_float_or_double(op, "input", input.scalar_type());
  TORCH_CHECK(input.dim() > 0, op, "input must be [..., features], but has shape []");
  check_alike(op, other, {"input", input});
  check_norm_settings(op, {"input", input}, {"weight", weight}, epsilon);
  if (scale.defined()) {
    check_dtype(op, "scale", scale.scalar_type(), {at::kFloat});
    check_same_device(op, {"scale", scale}, {"input", input});
    check_rank(op, "scale", scale, 0, "[]");
  }
}

std::tuple<Tensor, Tensor> normalize(Operator op, RmsMode mode, const Tensor& input, Named other,
                                     const std::optional<Tensor>& given_weight, double epsilon,
                                     const Tensor& scale = {}) {
  Tensor weight = given_weight.value_or(Tensor());
  check_operands(op, input, other, weight, epsilon, scale);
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

// `weights` are those of the two branches and of their sum.
void add_two_branches(const Tensor& out, const std::array<Tensor, 2>& branches,
                      const Tensor& residual, const std::array<Tensor, 3>& weights, double epsilon,
                      const Tensor& scale) {
#if OPKILN_WITH_CUDA
  using kernels::norm::TwoBranchParams;
  const int64_t width = out.size(-1);
  if (out.is_cuda() && out.element_size() == 2 && width % 8 == 0 &&
      width <= TwoBranchParams::kMaxWidth && std::ranges::all_of(weights, &Tensor::defined)) {
    const c10::cuda::CUDAGuard guard(out.device());
    Operands kept;
    return run_on_current_gpu(TwoBranchParams{
        .dtype = dtype_of(out),
        .rows = out.numel() / width,
        .width = static_cast<int>(width),
        .branches = {kept.data_of(branches[0]), kept.data_of(branches[1])},
        .residual = kept.data_of(residual),
        .weights = {kept.norm_of(weights[0]), kept.norm_of(weights[1]), kept.norm_of(weights[2])},
        .epsilon = static_cast<float>(epsilon),
        .factor = scale.defined() ? scale.const_data_ptr<float>() : nullptr,
        .out = out.mutable_data_ptr()});
  }
#endif
  const auto wide = [&](const Tensor& tensor) {
    return tensor.defined() && tensor.element_size() == 2 ? tensor.to(at::kFloat) : tensor;
  };
  const Tensor first = ops::rms_norm(wide(branches[0]), wide(weights[0]), epsilon);
  const Tensor sum = ops::rms_norm_add(wide(branches[1]), first, wide(weights[1]), epsilon);
  out.copy_(ops::rms_norm_add(sum, wide(residual), wide(weights[2]), epsilon, scale));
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
                    const std::optional<Tensor>& scale, const std::optional<Tensor>& other,
                    const std::optional<Tensor>& input_weight,
                    const std::optional<Tensor>& other_weight) {
  constexpr Operator kAdd{"rms_norm_add"};
  const Tensor factor = scale.value_or(Tensor());
  const std::array branches{input, other.value_or(Tensor())};
  const std::array weights{input_weight.value_or(Tensor()), other_weight.value_or(Tensor()),
                           weight.value_or(Tensor())};
  if (!branches[1].defined()) {
    TORCH_CHECK(!weights[0].defined() && !weights[1].defined(), kAdd,
                "input_weight and other_weight need other");
    return std::get<0>(
        normalize(kAdd, RmsMode::kAdd, input, {"residual", residual}, weight, epsilon, factor));
  }
  check_operands(kAdd, input, {"residual", residual}, weights[2], epsilon, factor);
  check_alike(kAdd, {"other", branches[1]}, {"input", input});
  check_norm_settings(kAdd, {"input", input}, {"input_weight", weights[0]}, epsilon);
  check_norm_settings(kAdd, {"input", input}, {"other_weight", weights[1]}, epsilon);
  Tensor out = at::empty_symint(input.sym_sizes(), input.options());
  if (has_work(out)) add_two_branches(out, branches, residual, weights, epsilon, factor);
  return out;
}

Tensor rms_norm_backward(const Tensor& grad_output, const Tensor& input,
                         const std::optional<Tensor>& weight, double epsilon) {
  return std::get<0>(normalize({"rms_norm_backward"}, RmsMode::kBackward, input,
                               {"grad_output", grad_output}, weight, epsilon));
}

}  // namespace opkiln::ops
