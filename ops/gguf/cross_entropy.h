#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

namespace opkiln::ops {

at::Tensor gguf_cross_entropy(const at::Tensor& x, const at::Tensor& data, int64_t type,
                              const at::Tensor& labels, int64_t ignore_index, double softcap);
// Also each token's gradient of its own loss, of x's shape and the loss's dtype.
std::tuple<at::Tensor, at::Tensor> gguf_cross_entropy_with_gradient(
    const at::Tensor& x, const at::Tensor& data, int64_t type, const at::Tensor& labels,
    int64_t ignore_index, double softcap);

}  // namespace opkiln::ops
