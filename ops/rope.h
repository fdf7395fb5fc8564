#pragma once

#include <ATen/core/Tensor.h>

namespace opkiln::ops {

at::Tensor rope(const at::Tensor& input, const at::Tensor& positions, const at::Tensor& frequencies,
                bool interleaved);
at::Tensor rope_kv_cache_write(const at::Tensor& k_cache, const at::Tensor& v_cache,
                               const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                               const at::Tensor& slots, const at::Tensor& positions,
                               const at::Tensor& frequencies, bool interleaved,
                               const std::optional<at::Tensor>& q_norm,
                               const std::optional<at::Tensor>& k_norm, double epsilon,
                               const std::optional<at::Tensor>& k_scale,
                               const std::optional<at::Tensor>& v_scale, bool normalize_v);

}  // namespace opkiln::ops
