#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

namespace opkiln::ops {

std::tuple<at::Tensor, at::Tensor> max_pool2d_forward(const at::Tensor& input, int64_t kernel_h,
                                                      int64_t kernel_w, int64_t stride_h,
                                                      int64_t stride_w, int64_t pad_h,
                                                      int64_t pad_w);
at::Tensor max_pool2d_backward(const at::Tensor& grad_output, const at::Tensor& indices,
                               c10::SymInt height, c10::SymInt width, int64_t kernel_h,
                               int64_t kernel_w, int64_t stride_h, int64_t stride_w, int64_t pad_h,
                               int64_t pad_w);

}  // namespace opkiln::ops
