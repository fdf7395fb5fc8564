// Max pooling of [batch, channels, height, width], with or without the batch.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/export.h>

#include <tuple>

namespace opkiln {

// The maxima, and where each lies as an int32 h * width + w.
OPKILN_API std::tuple<at::Tensor, at::Tensor> max_pool2d_forward(const at::Tensor& input,
                                                                 int64_t kernel_h, int64_t kernel_w,
                                                                 int64_t stride_h, int64_t stride_w,
                                                                 int64_t pad_h, int64_t pad_w);
// `height` and `width` are the input's.
OPKILN_API at::Tensor max_pool2d_backward(const at::Tensor& grad_output, const at::Tensor& indices,
                                          c10::SymInt height, c10::SymInt width, int64_t kernel_h,
                                          int64_t kernel_w, int64_t stride_h, int64_t stride_w,
                                          int64_t pad_h, int64_t pad_w);

}  // namespace opkiln
