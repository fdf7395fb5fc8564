// Entry points of max pooling and its derivative.
#pragma once

#include <cstdint>

#include "kernels/core/divisor.h"
#include "kernels/core/dtype.h"
#include "kernels/cpu/tier.h"

namespace opkiln::kernels::pooling {

// The most that a kernel, a stride, a height or a row's elements may be, so that ints suffice.
inline constexpr int64_t kMaxExtent = int64_t{1} << 28;

// The windows along the height or the width. Each has at least one element.
struct Axis {
  int size;
  int windows;
  int kernel;
  Divisor stride;
  int pad;

  OPKILN_HOST_DEVICE int origin(int window) const { return window * stride - pad; }
  OPKILN_HOST_DEVICE int begin(int window) const { return max(origin(window), 0); }
  OPKILN_HOST_DEVICE int end(int window) const { return min(origin(window) + kernel, size); }

  // The first window that reaches `place`, and the first that starts after it.
  OPKILN_HOST_DEVICE int first_window(int place) const {
    return place + pad < kernel ? 0 : (place + pad - kernel) / stride + 1;
  }
  OPKILN_HOST_DEVICE int end_window(int place) const {
    return min((place + pad) / stride + 1, windows);
  }
};

// The tensors are dense, 16-byte aligned and [images, height, width, depth]. In NCHW each channel
// is an image of depth 1.
struct Params {
  DType dtype;
  bool is_backward;
  int64_t images;
  Axis rows;
  Axis columns;
  int depth;
  const void* from;  // the input, or the output's gradient
  void* to;
  // Written by the forward pass. The derivative ignores one that lies outside its own window.
  int32_t* indices;
};

// As in torch, the first of equal values stays, and the last NaN.
template <class S>
OPKILN_HOST_DEVICE bool replaces(S value, S best) {
  return (value > best) | (value != value);  // NOLINT(misc-redundant-expression)
}

void run_cpu(const Params& params);
template <cpu::Tier kTier>
void run_tier(const Params& params);

void run_cuda(const Params& params, Stream stream);

}  // namespace opkiln::kernels::pooling
