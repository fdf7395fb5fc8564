// LoRA updates beside a frozen layer, for inference.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/export.h>

#include <optional>

namespace opkiln {

inline constexpr int64_t kMaxLoraAdapters = 8;

// y + x * a[i]^T * b[i]^T, where i is each token's entry in `ids`, and -1 adds nothing. With
// `norm_weight`, x is its rms_norm. With `gated`, the sums are gate and up in turn, and the result
// is their SwiGLU.
OPKILN_API at::Tensor lora_add(const at::Tensor& y, const at::Tensor& x, at::TensorList a,
                               at::TensorList b, const std::optional<at::Tensor>& ids = {},
                               const std::optional<at::Tensor>& norm_weight = {},
                               double epsilon = 1e-6, bool gated = false);

}  // namespace opkiln
