// Operators on the blocks of a GGUF file. `data` is uint8 [..., rows, bytes_per_row], exactly as
// the file has it, and `type` is ggml's id for it. A `scale` is a frozen float32 factor for each
// row of the weight.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/export.h>

#include <optional>
#include <string_view>

namespace opkiln {

// While one exists, this thread's CUDA products on packed weights may read their `data` before the
// kernels ahead of them have ended, which saves up to 1 us each. Between the last write to such
// data and the first product, the stream must have a copy or one of torch's own kernels for copying
// or elementwise work.
class OPKILN_API ConstantWeightsGuard {
 public:
  ConstantWeightsGuard();
  ConstantWeightsGuard(const ConstantWeightsGuard&) = delete;
  ConstantWeightsGuard& operator=(const ConstantWeightsGuard&) = delete;
  ~ConstantWeightsGuard();

 private:
  bool was_on_;
};

OPKILN_API at::Tensor gguf_dequantize(const at::Tensor& data, int64_t type, at::ScalarType dtype);

// x * W^T + bias + residual, where the bias is a row or has the result's shape. It is
// differentiable in x, bias and residual, and casts them under autocast.
OPKILN_API at::Tensor gguf_linear(const at::Tensor& x, const at::Tensor& data, int64_t type,
                                  const std::optional<at::Tensor>& bias = std::nullopt,
                                  const std::optional<at::Tensor>& scale = std::nullopt,
                                  const std::optional<at::Tensor>& residual = std::nullopt);

// activation(x * gate^T) * (x * up^T), where the rows of `data` and the values of `bias` are those
// of gate and up in turn. The activation is "silu", "gelu_tanh" or "clamped_swiglu".
OPKILN_API at::Tensor gguf_gated_linear(const at::Tensor& x, const at::Tensor& data, int64_t type,
                                        const std::optional<at::Tensor>& bias = std::nullopt,
                                        std::string_view activation = "silu",
                                        const std::optional<at::Tensor>& scale = std::nullopt);

// gguf_linear of rms_norm(x, norm_weight, epsilon) with each part of `data`, side by side; or
// gguf_gated_linear with its one part. `biases` and `scales` are empty or have a row for each part.
OPKILN_API at::Tensor gguf_normed_linear(const at::Tensor& x, const at::Tensor& norm_weight,
                                         double epsilon, at::TensorList data, at::IntArrayRef types,
                                         at::TensorList biases = {}, bool gated = false,
                                         std::string_view activation = "silu",
                                         at::TensorList scales = {});

// grad_output * W.
OPKILN_API at::Tensor gguf_linear_backward(const at::Tensor& grad_output, const at::Tensor& data,
                                           int64_t type,
                                           const std::optional<at::Tensor>& scale = std::nullopt);

// Each token's loss for the logits x * W^T, which never exist whole.
OPKILN_API at::Tensor gguf_cross_entropy(const at::Tensor& x, const at::Tensor& data, int64_t type,
                                         const at::Tensor& labels, int64_t ignore_index = -100,
                                         double softcap = 0);

// The rows that `ids` names. An id out of range gives a row of NaN.
OPKILN_API at::Tensor gguf_embedding(const at::Tensor& ids, const at::Tensor& data, int64_t type,
                                     at::ScalarType dtype);

// These two take Q4_K in the split form of docs/gguf.md, not the file's bytes.
OPKILN_API at::Tensor dequant_gguf_q4k(const at::Tensor& packed, const at::Tensor& scales,
                                       const at::Tensor& mins);
OPKILN_API at::Tensor dequant_gguf_q4k_batched(const at::Tensor& packed, const at::Tensor& scales,
                                               const at::Tensor& mins, c10::SymInt feat_len);

}  // namespace opkiln
