// The shape and memory order of an elementwise result.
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

}  // namespace opkiln::ops
