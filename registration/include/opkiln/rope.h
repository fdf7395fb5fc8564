// Rotary position embedding of [..., heads, dim], where `positions` has the leading dimensions.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/export.h>

namespace opkiln {

// Pair i of each head turns by position * frequencies[i]. It is the elements (2i, 2i + 1) if
// `interleaved`, and else (i, i + frequencies.size(0)).
OPKILN_API at::Tensor rope(const at::Tensor& input, const at::Tensor& positions,
                           const at::Tensor& frequencies, bool interleaved = false);

// Returns rope(q), and stores rope(k) and v as kv_cache_write does. For inference. With the two
// weights, each head of q and k first goes through rms_norm, and with `normalize_v` each head of v
// too, without a weight.
OPKILN_API at::Tensor rope_kv_cache_write(
    const at::Tensor& k_cache, const at::Tensor& v_cache, const at::Tensor& q, const at::Tensor& k,
    const at::Tensor& v, const at::Tensor& slots, const at::Tensor& positions,
    const at::Tensor& frequencies, bool interleaved = false,
    const std::optional<at::Tensor>& q_norm = {}, const std::optional<at::Tensor>& k_norm = {},
    double epsilon = 1e-6, const std::optional<at::Tensor>& k_scale = {},
    const std::optional<at::Tensor>& v_scale = {}, bool normalize_v = false);

}  // namespace opkiln
