#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace opkiln::ops {

// Adam, or AdamW if `kDecoupled`.
template <bool kDecoupled>
void adam_update(const at::Tensor& params, const at::Tensor& grads, const at::Tensor& m,
                 const at::Tensor& v, double lr, double beta1, double beta2, double epsilon,
                 double weight_decay, c10::SymInt step);

template <bool kDecoupled>
void adam_update_tensor(const at::Tensor& params, const at::Tensor& grads, const at::Tensor& m,
                        const at::Tensor& v, const at::Tensor& lr, double beta1, double beta2,
                        double epsilon, double weight_decay, const at::Tensor& step);

void adam_update_many(at::TensorList params, at::TensorList grads, at::TensorList m,
                      at::TensorList v, at::TensorList steps, const at::Tensor& lr, double beta1,
                      double beta2, double epsilon, double weight_decay, bool decoupled,
                      bool maximize, const std::optional<at::Tensor>& grad_scale,
                      const std::optional<at::Tensor>& found_inf,
                      std::optional<int64_t> rounding_seed);

}  // namespace opkiln::ops
