// Argument checks that families share. All of them work on symbolic sizes.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/SymBool.h>

#include <initializer_list>

namespace opkiln::ops {

// Starts the message of a failed check: TORCH_CHECK(ok, op, "probs must be ...").
struct Operator {
  const char* name;
};

std::ostream& operator<<(std::ostream& stream, Operator op);

// As Python spells it.
std::string name_of(at::ScalarType dtype);

void check_dtype(Operator op, const char* argument, at::ScalarType dtype,
                 std::initializer_list<at::ScalarType> allowed);
// float16, bfloat16 or float32.
void check_float(Operator op, const char* argument, const at::Tensor& tensor);
void check_float_or_double(Operator op, const char* argument, at::ScalarType dtype);
void check_index(Operator op, const char* argument, const at::Tensor& tensor);

void check_rank(Operator op, const char* argument, const at::Tensor& tensor, int64_t rank,
                const char* layout);

// Sizes that depend on data are taken to agree, and checked when the program runs.
bool have_same_sizes(c10::SymIntArrayRef first, c10::SymIntArrayRef second);

struct Named {
  const char* name;
  const at::Tensor& tensor;
};

void check_same_device(Operator op, Named argument, Named other);
void check_same_dtype(Operator op, Named argument, Named other);
void check_same_shape(Operator op, Named argument, Named other);

}  // namespace opkiln::ops
