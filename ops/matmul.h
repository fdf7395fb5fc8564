#pragma once

#include <ATen/core/Tensor.h>

namespace opkiln::ops {

at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, bool use_tiled);
at::Tensor batched_matmul(const at::Tensor& a, const at::Tensor& b);

}  // namespace opkiln::ops
