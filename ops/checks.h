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

// An argument's name, with a place if it is a list: "grads[3]".
struct Label {
  Label(const char* text, int64_t place = -1) : text(text), place(place) {}

  const char* text;
  int64_t place;
};

std::ostream& operator<<(std::ostream& stream, Label label);

// As Python spells it.
std::string name_of(at::ScalarType dtype);

void check_dtype(Operator op, Label argument, at::ScalarType dtype,
                 std::initializer_list<at::ScalarType> allowed);
// float16, bfloat16 or float32.
void check_float(Operator op, Label argument, const at::Tensor& tensor);
void check_float_or_double(Operator op, Label argument, at::ScalarType dtype);
void check_index(Operator op, Label argument, const at::Tensor& tensor);
void check_not_negative(Operator op, const char* argument, double value);
// At most 2^30, for a kernel that counts in an int.
void check_count(Operator op, const char* what, const c10::SymInt& count);

void check_rank(Operator op, Label argument, const at::Tensor& tensor, int64_t rank,
                const char* layout);

// Sizes that depend on data are taken to agree, and checked when the program runs.
bool have_same_sizes(c10::SymIntArrayRef first, c10::SymIntArrayRef second);

struct Named {
  Label name;
  const at::Tensor& tensor;
};

void check_same_device(Operator op, Named argument, Named other);
void check_same_dtype(Operator op, Named argument, Named other);
void check_same_shape(Operator op, Named argument, Named other);
// The dtype of `other`, or float32 if that has 16 bits.
void check_same_or_float32(Operator op, Named argument, Named other);
// The same device, dtype and shape.
void check_alike(Operator op, Named argument, Named other);

}  // namespace opkiln::ops
