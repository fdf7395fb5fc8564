// What the derivatives of the products with packed weights share.
#pragma once

#include "kernels/math/gate.h"
#include "registration/autograd.h"

namespace opkiln::registration {

// Saves the packed bytes and the scale, only if `dense` needs them, and then any ids.
void save_weight(AutogradContext* context, const char* name, const at::Tensor& dense,
                 const at::Tensor& data, int64_t type, const std::optional<at::Tensor>& scale,
                 const at::Tensor& ids = {});

// From differentiable operators. Where it takes several, they work in at least float32.
at::Tensor gate_in_steps(const at::Tensor& gate, const at::Tensor& up,
                         kernels::math::Activation activation);

inline std::optional<at::Tensor> nth(at::TensorList list, size_t i) {
  return list.empty() ? std::nullopt : std::optional(list[i]);
}

}  // namespace opkiln::registration
