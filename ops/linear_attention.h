#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

namespace opkiln::ops {

at::Tensor causal_conv1d(const at::Tensor& state, const at::Tensor& x, const at::Tensor& weight,
                         const at::Tensor& slots, const std::optional<at::Tensor>& cu_seqlens,
                         const std::optional<at::Tensor>& initial_slots,
                         const std::optional<at::Tensor>& checkpoints,
                         const std::optional<at::Tensor>& bias, std::string_view activation);

at::Tensor gated_delta_rule(const at::Tensor& state, const at::Tensor& q, const at::Tensor& k,
                            const at::Tensor& v, const at::Tensor& g, const at::Tensor& beta,
                            const at::Tensor& slots, const std::optional<at::Tensor>& cu_seqlens,
                            const std::optional<at::Tensor>& initial_slots,
                            const std::optional<at::Tensor>& checkpoints,
                            std::optional<double> scale, bool tiled, bool l2_norm,
                            const std::optional<at::Tensor>& a,
                            const std::optional<at::Tensor>& dt_bias,
                            const std::optional<at::Tensor>& z,
                            const std::optional<at::Tensor>& norm_weight, double epsilon);

}  // namespace opkiln::ops
