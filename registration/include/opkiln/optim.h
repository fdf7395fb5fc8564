// Adam and AdamW, in place. The moments are float32 or of the parameters' dtype.
// <opkiln/optimizers.h> has optimizer classes on these.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/export.h>

#include <optional>

namespace opkiln {

// `step` counts from 1.
OPKILN_API void adam_update(const at::Tensor& params, const at::Tensor& grads, const at::Tensor& m,
                            const at::Tensor& v, double lr, double beta1, double beta2,
                            double epsilon, double weight_decay, c10::SymInt step);
OPKILN_API void adamw_update(const at::Tensor& params, const at::Tensor& grads, const at::Tensor& m,
                             const at::Tensor& v, double lr, double beta1, double beta2,
                             double epsilon, double weight_decay, c10::SymInt step);

// A CUDA graph follows `lr` and `step` if they are on the GPU.
OPKILN_API void adam_update_tensor(const at::Tensor& params, const at::Tensor& grads,
                                   const at::Tensor& m, const at::Tensor& v, const at::Tensor& lr,
                                   double beta1, double beta2, double epsilon, double weight_decay,
                                   const at::Tensor& step);
OPKILN_API void adamw_update_tensor(const at::Tensor& params, const at::Tensor& grads,
                                    const at::Tensor& m, const at::Tensor& v, const at::Tensor& lr,
                                    double beta1, double beta2, double epsilon, double weight_decay,
                                    const at::Tensor& step);

// `steps` are float32 counts of the steps taken so far, which the call advances. Gradients are
// divided by `grad_scale`, and nothing changes unless `found_inf` is 0. With a `rounding_seed`,
// what is stored as bfloat16 is rounded stochastically.
OPKILN_API void adam_update_many(at::TensorList params, at::TensorList grads, at::TensorList m,
                                 at::TensorList v, at::TensorList steps, const at::Tensor& lr,
                                 double beta1, double beta2, double epsilon, double weight_decay,
                                 bool decoupled = false, bool maximize = false,
                                 const std::optional<at::Tensor>& grad_scale = {},
                                 const std::optional<at::Tensor>& found_inf = {},
                                 std::optional<int64_t> rounding_seed = {});

}  // namespace opkiln
