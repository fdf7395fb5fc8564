// The shape and memory order of a result.
#pragma once

#include <ATen/core/DimVector.h>
#include <ATen/core/Tensor.h>

#include "ops/checks.h"

namespace opkiln::ops {

at::SymDimVector broadcast_shape(Operator op, Named a, Named b);

// The dimensions of `shape` from outermost to innermost, as they lie in `a` or else in `b`.
// An operand that is broadcast has no say; if both are, the order is row-major.
at::DimVector memory_order(c10::SymIntArrayRef shape, const at::Tensor& a, const at::Tensor& b);

at::Tensor empty_in_order(c10::SymIntArrayRef shape, at::IntArrayRef order,
                          at::TensorOptions options);

// The tensor or a copy, permuted into `order`, that is dense and starts at a multiple of 16 bytes.
at::Tensor dense_in_order(const at::Tensor& tensor, at::IntArrayRef order);

// A tensor that lies in `order`, seen as [outer, middle, inner] with `dim` in the middle.
struct Thirds {
  int64_t outer;
  int64_t middle;
  int64_t inner;
};

Thirds split_around(int64_t dim, at::IntArrayRef shape, at::IntArrayRef order);

}  // namespace opkiln::ops
