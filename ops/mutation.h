// What an operator does before it writes to its arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/checks.h"

namespace opkiln::ops {

// Whether a byte belongs to both. Views that merely interleave share none. With symbolic sizes the
// answer is no, and the real call decides.
bool share_memory(const at::Tensor& first, const at::Tensor& second);

// Refuses a tensor in which two indices lead to the same element.
void check_elements_distinct(Operator op, Named argument);
void check_disjoint(Operator op, Named argument, Named other);
// Both checks, for each written tensor against all others, without trying every pair.
void check_all_disjoint(Operator op, c10::ArrayRef<Named> written, c10::ArrayRef<Named> read);

// Copies the source, unless the target is the same memory.
void fill_unless_same(const at::Tensor& target, const at::Tensor& source);

// Tells autograd that the tensor changes. It throws for an inference tensor outside inference mode,
// so it comes before the first write.
void mark_changed(const at::Tensor& tensor);

}  // namespace opkiln::ops
