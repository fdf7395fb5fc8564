#include "ops/batch_norm.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>

#include <cmath>

#include "kernels/norm/batch_norm.h"
#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/layout.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using kernels::norm::BatchParams;
using kernels::norm::Mode;
using kernels::norm::PerChannel;

// Checks the arguments of one call as they are given, and then runs it.
class Call {
 public:
  Call(Operator op, Mode mode, const Tensor& input, double epsilon)
      : op_(op), input_(input), params_{.mode = mode, .epsilon = epsilon} {
    check_float_or_double(op, "input", input.scalar_type());
    TORCH_CHECK(input.dim() >= 2, op, "input must be [batch, channels, ...], but has shape ",
                input.sym_sizes());
    check_not_negative(op, "epsilon", epsilon);
  }

  Call& with(PerChannel BatchParams::*field, Label name, const std::optional<Tensor>& tensor) {
    if (!tensor.has_value() || !tensor->defined()) return *this;
    check_same_device(op_, {name, *tensor}, {"input", input_});
    const bool is_as_input = tensor->scalar_type() == input_.scalar_type();
    check_same_or_float32(op_, {name, *tensor}, {"input", input_});
    TORCH_CHECK(have_same_sizes(tensor->sym_sizes(), {input_.sym_size(1)}), op_, name,
                " must have shape [", input_.sym_size(1), "], one value for each channel, but has ",
                tensor->sym_sizes());
    if (has_work(input_))
      params_.*field = {tensor->const_data_ptr(), tensor->stride(0), is_as_input};
    return *this;
  }

  // The result of the input's shape, and then those for each channel unless the mode is kInfer.
  ThreeTensors run(const Tensor& gradient = {}) {
    if (gradient.defined()) check_alike(op_, {"grad_output", gradient}, {"input", input_});
    const at::DimVector order = memory_order(input_.sym_sizes(), input_, input_);
    const Tensor out = empty_in_order(input_.sym_sizes(), order, input_.options());
    Tensor results[2];
    for (int i = 0; i < 2 && params_.mode != Mode::kInfer; ++i) {
      results[i] = at::empty_symint({input_.sym_size(1)},
                                    input_.options().dtype(at::toOpMathType(input_.scalar_type())));
      if (out.is_meta()) continue;
      // No elements have no mean, and their gradients add up to 0.
      if (!has_work(out)) results[i].fill_(gradient.defined() ? 0 : NAN);
      params_.results[i] = results[i].mutable_data_ptr();
    }

    if (has_work(out)) {
      const Tensor x = dense_in_order(input_, order);
      const Tensor g = gradient.defined() ? dense_in_order(gradient, order) : x;
      const auto [outer, middle, inner] = split_around(1, input_.sizes(), order);
      params_.operands = {.dtype = dtype_of(x),
                          .lines = kernels::sweep::Lines::across_middle(outer, middle, inner),
                          .x = x.const_data_ptr(),
                          .g = g.const_data_ptr(),
                          .out = out.mutable_data_ptr()};
      run_on(out.device(), params_);
    }
    return {out, results[0], results[1]};
  }

 private:
  Operator op_;
  const Tensor& input_;
  BatchParams params_;
};

}  // namespace

Tensor batch_norm_forward(const Tensor& input, const Tensor& gamma, const Tensor& beta,
                          const Tensor& running_mean, const Tensor& running_var, double epsilon) {
  return std::get<0>(Call({"batch_norm_forward"}, Mode::kInfer, input, epsilon)
                         .with(&BatchParams::gamma, "gamma", gamma)
                         .with(&BatchParams::beta, "beta", beta)
                         .with(&BatchParams::mean, "running_mean", running_mean)
                         .with(&BatchParams::variance, "running_var", running_var)
                         .run());
}

ThreeTensors batch_norm_backward(const Tensor& grad_output, const Tensor& input,
                                 const Tensor& gamma, const Tensor& mean, const Tensor& var,
                                 double epsilon) {
  return Call({"batch_norm_backward"}, Mode::kInferBackward, input, epsilon)
      .with(&BatchParams::gamma, "gamma", gamma)
      .with(&BatchParams::mean, "mean", mean)
      .with(&BatchParams::variance, "var", var)
      .run(grad_output);
}

ThreeTensors batch_norm_train(const Tensor& input, const Tensor& gamma, const Tensor& beta,
                              double epsilon) {
  return Call({"batch_norm_train"}, Mode::kTrain, input, epsilon)
      .with(&BatchParams::gamma, "gamma", gamma)
      .with(&BatchParams::beta, "beta", beta)
      .run();
}

ThreeTensors batch_norm_train_backward(const Tensor& grad_output, const Tensor& input,
                                       const Tensor& gamma, const Tensor& mean, const Tensor& var,
                                       double epsilon, const std::optional<Tensor>& grad_mean,
                                       const std::optional<Tensor>& grad_var) {
  return Call({"batch_norm_train_backward"}, Mode::kTrainBackward, input, epsilon)
      .with(&BatchParams::gamma, "gamma", gamma)
      .with(&BatchParams::mean, "mean", mean)
      .with(&BatchParams::variance, "var", var)
      .with(&BatchParams::grad_mean, "grad_mean", grad_mean)
      .with(&BatchParams::grad_variance, "grad_var", grad_var)
      .run(grad_output);
}

}  // namespace opkiln::ops
