// The base of every derivative.
#pragma once

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>
#include <tuple>
#include <type_traits>

namespace opkiln::registration {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Whether autograd has a stake in an argument: it records its gradient, or carries a forward one.
template <class Argument>
bool involves_autograd(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    return argument.defined() && ((argument.requires_grad() && at::GradMode::is_enabled()) ||
                                  argument._fw_grad(/*level=*/0).defined());
  } else if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
    return argument.has_value() && involves_autograd(*argument);
  } else if constexpr (std::is_same_v<Argument, at::TensorList>) {
    return std::any_of(argument.begin(), argument.end(), involves_autograd<at::Tensor>);
  } else {
    return false;
  }
}

// For a product, where each factor is needed only for the other's gradient.
inline void save_each_for_the_other(AutogradContext* context, const at::Tensor& a,
                                    const at::Tensor& b) {
  context->save_for_backward(
      {b.requires_grad() ? a : at::Tensor(), a.requires_grad() ? b : at::Tensor()});
}

// `Derived` supplies forward and backward. Its forward reaches the kernel through `compute`, which
// is the public function `kOperator` with autograd switched off. It returns several results as a
// list.
template <class Derived, auto kOperator, class Signature = decltype(kOperator)>
struct Derivative;

template <class Derived, auto kOperator, class Result, class... Arguments>
struct Derivative<Derived, kOperator, Result (*)(Arguments...)>
    : torch::autograd::Function<Derived> {
  static constexpr bool is_traceable = true;  // for compiled autograd

  static Result compute(Arguments... arguments) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return kOperator(arguments...);
  }

  // Building a graph node costs more host time than the rest of a call, so inference skips it.
  static Result record(Arguments... arguments) {
    if (!(involves_autograd(arguments) || ...)) return compute(arguments...);
    if constexpr (std::is_same_v<Result, at::Tensor>) {
      return Derived::apply(arguments...);
    } else {
      const variable_list outputs = Derived::apply(arguments...);
      Result result;
      auto next = outputs.begin();
      std::apply([&](auto&... tensors) { ((tensors = *next++), ...); }, result);
      return result;
    }
  }

  static torch::CppFunction kernel() { return torch::CppFunction(TORCH_FN(record)); }
};

}  // namespace opkiln::registration
