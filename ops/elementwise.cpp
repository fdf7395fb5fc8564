#include "ops/elementwise.h"

#include <ATen/ops/result_type.h>
#include <ATen/ops/scalar_tensor.h>

#include <optional>

#include "kernels/elementwise/elementwise.h"
#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/layout.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using kernels::elementwise::Function;
using kernels::elementwise::Walk;

std::optional<Walk> plan_walk(const Tensor& out, at::IntArrayRef order, const Tensor& a,
                              const Tensor& b) {
  const auto stride = [&](const Tensor& input, int64_t dim) -> int64_t {
    const int64_t own = dim - (out.dim() - input.dim());
    return own < 0 || input.size(own) == 1 ? 0 : input.stride(own);
  };
  Walk walk;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (!walk.extend({out.size(*dim), {stride(a, *dim), stride(b, *dim)}})) return std::nullopt;
  }
  return walk;
}

// Gives an input the result's dtype and device. Only a CPU scalar can be on another device.
Tensor matched(const Tensor& input, const Tensor& out) {
  if (input.device() != out.device()) return at::scalar_tensor(input.item(), out.options());
  return input.scalar_type() == out.scalar_type() ? input : input.to(out.scalar_type());
}

Tensor map(Function function, const Tensor& first, const Tensor& second, c10::SymIntArrayRef shape,
           at::IntArrayRef order, at::TensorOptions options) {
  Tensor out = empty_in_order(shape, order, options);
  if (!has_work(out)) return out;

  Tensor a = matched(first, out);
  Tensor b = matched(second, out);
  std::optional<Walk> walk = plan_walk(out, order, a, b);
  if (!walk) {  // More axes than a kernel takes: copy the inputs into the result's layout.
    a = empty_in_order(shape, order, options).copy_(a);
    b = first.is_same(second) ? a : empty_in_order(shape, order, options).copy_(b);
    walk = plan_walk(out, order, a, b);
  }
  run_on(out.device(),
         kernels::elementwise::Params{.function = function,
                                      .dtype = dtype_of(out),
                                      .count = out.numel(),
                                      .out = out.mutable_data_ptr(),
                                      .inputs = {a.const_data_ptr(), b.const_data_ptr()},
                                      .walk = walk.value()});
  return out;
}

Tensor arithmetic(Operator op, Function function, const Tensor& a, const Tensor& b) {
  const auto is_cpu_scalar = [](const Tensor& tensor) {
    return tensor.is_cpu() && tensor.dim() == 0;
  };
  if (!is_cpu_scalar(a) && !is_cpu_scalar(b)) check_same_device(op, {"b", b}, {"a", a});
  const at::ScalarType dtype = at::result_type(a, b);
  check_float_or_double(op, "the common dtype of a and b", dtype);
  const at::SymDimVector shape = broadcast_shape(op, {"a", a}, {"b", b});
  return map(function, a, b, shape, memory_order(shape, a, b),
             (is_cpu_scalar(a) ? b : a).options().dtype(dtype));
}

Tensor activation(Operator op, Function function, const Tensor& input) {
  check_float_or_double(op, "input", input.scalar_type());
  const c10::SymIntArrayRef shape = input.sym_sizes();
  return map(function, input, input, shape, memory_order(shape, input, input), input.options());
}

// The result lies in memory as the forward tensor does, whatever the incoming gradient's layout.
Tensor derivative(Operator op, Function function, const Tensor& grad_output, Named forward) {
  check_float_or_double(op, forward.name, forward.tensor.scalar_type());
  check_alike(op, {"grad_output", grad_output}, forward);
  const c10::SymIntArrayRef shape = forward.tensor.sym_sizes();
  return map(function, grad_output, forward.tensor, shape,
             memory_order(shape, forward.tensor, grad_output), forward.tensor.options());
}

bool uses_tanh(Operator op, std::string_view approximate) {
  TORCH_CHECK(approximate == "none" || approximate == "tanh", op,
              R"(approximate must be "none" or "tanh", but is ")", approximate, '"');
  return approximate == "tanh";
}

}  // namespace

Tensor vector_add(const Tensor& a, const Tensor& b) {
  return arithmetic({"vector_add"}, Function::kAdd, a, b);
}

Tensor vector_mul(const Tensor& a, const Tensor& b) {
  return arithmetic({"vector_mul"}, Function::kMultiply, a, b);
}

Tensor relu_forward(const Tensor& input) {
  return activation({"relu_forward"}, Function::kRelu, input);
}

Tensor relu_backward(const Tensor& grad_output, const Tensor& input) {
  return derivative({"relu_backward"}, Function::kReluBackward, grad_output, {"input", input});
}

Tensor sigmoid_forward(const Tensor& input) {
  return activation({"sigmoid_forward"}, Function::kSigmoid, input);
}

Tensor sigmoid_backward(const Tensor& grad_output, const Tensor& output) {
  return derivative({"sigmoid_backward"}, Function::kSigmoidBackward, grad_output,
                    {"output", output});
}

Tensor gelu_forward(const Tensor& input, std::string_view approximate) {
  const Operator op{"gelu_forward"};
  return activation(op, uses_tanh(op, approximate) ? Function::kTanhGelu : Function::kGelu, input);
}

Tensor gelu_backward(const Tensor& grad_output, const Tensor& input, std::string_view approximate) {
  const Operator op{"gelu_backward"};
  const Function function =
      uses_tanh(op, approximate) ? Function::kTanhGeluBackward : Function::kGeluBackward;
  return derivative(op, function, grad_output, {"input", input});
}

Tensor gelu_double_backward(const Tensor& grad_output, const Tensor& input,
                            std::string_view approximate) {
  const Operator op{"gelu_double_backward"};
  const Function function = uses_tanh(op, approximate) ? Function::kTanhGeluDoubleBackward
                                                       : Function::kGeluDoubleBackward;
  return derivative(op, function, grad_output, {"input", input});
}

Tensor silu_mul(const Tensor& gate, const Tensor& up) {
  const Operator op{"silu_mul"};
  check_float_or_double(op, "gate", gate.scalar_type());
  check_alike(op, {"up", up}, {"gate", gate});
  return apply_gate(gate, up, kernels::math::Activation::kSilu);
}

Tensor silu_backward(const Tensor& grad_output, const Tensor& input) {
  return derivative({"silu_backward"}, Function::kSiluBackward, grad_output, {"input", input});
}

Tensor apply_gate(const Tensor& gate, const Tensor& up, kernels::math::Activation activation) {
  using enum kernels::math::Activation;
  const Function function = activation == kSilu       ? Function::kSiluMultiply
                            : activation == kTanhGelu ? Function::kTanhGeluMultiply
                                                      : Function::kClampedSwiglu;
  const c10::SymIntArrayRef shape = gate.sym_sizes();
  return map(function, gate, up, shape, memory_order(shape, gate, up), gate.options());
}

Tensor sigmoid_mul(const Tensor& gate, const Tensor& x) {
  const c10::SymIntArrayRef shape = x.sym_sizes();
  return map(Function::kSigmoidMultiply, gate, x, shape, memory_order(shape, x, x), x.options());
}

}  // namespace opkiln::ops
