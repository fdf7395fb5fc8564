#include "ops/checks.h"

#include <algorithm>
#include <cmath>
#include <string>

namespace opkiln::ops {

std::ostream& operator<<(std::ostream& stream, Operator op) {
  return stream << "opkiln::" << op.name << ": ";
}

std::ostream& operator<<(std::ostream& stream, Label label) {
  stream << label.text;
  return label.place < 0 ? stream : stream << '[' << label.place << ']';
}

std::string name_of(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

void check_dtype(Operator op, Label argument, at::ScalarType dtype,
                 std::initializer_list<at::ScalarType> allowed) {
  if (std::find(allowed.begin(), allowed.end(), dtype) != allowed.end()) return;
  std::string choices;
  for (const at::ScalarType& choice : allowed) {
    if (!choices.empty()) choices += &choice + 1 == allowed.end() ? " or " : ", ";
    choices += name_of(choice);
  }
  TORCH_CHECK(false, op, argument, " must be ", choices, ", but is ", name_of(dtype));
}

void check_float(Operator op, Label argument, const at::Tensor& tensor) {
  check_dtype(op, argument, tensor.scalar_type(), {at::kHalf, at::kBFloat16, at::kFloat});
}

void check_float_or_double(Operator op, Label argument, at::ScalarType dtype) {
  check_dtype(op, argument, dtype, {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble});
}

void check_index(Operator op, Label argument, const at::Tensor& tensor) {
  check_dtype(op, argument, tensor.scalar_type(), {at::kInt, at::kLong});
}

void check_not_negative(Operator op, const char* argument, double value) {
  TORCH_CHECK(value >= 0 && std::isfinite(value), op, argument,
              " must be finite and at least 0, but is ", value);
}

void check_count(Operator op, const char* what, const c10::SymInt& count) {
  // A guard on a symbolic size would narrow the range of an exported program.
  const int64_t known = count.maybe_as_int().value_or(0);
  TORCH_CHECK(known <= 1 << 30, op, what, " must be at most 2^30, but is ", known);
}

void check_rank(Operator op, Label argument, const at::Tensor& tensor, int64_t rank,
                const char* layout) {
  TORCH_CHECK(tensor.dim() == rank, op, argument, " must be ", layout, ", but has shape ",
              tensor.sym_sizes());
}

void check_same_device(Operator op, Named argument, Named other) {
  TORCH_CHECK(argument.tensor.device() == other.tensor.device(), op, argument.name,
              " must be on the device of ", other.name, " (", other.tensor.device(),
              "), but is on ", argument.tensor.device());
}

void check_same_dtype(Operator op, Named argument, Named other) {
  TORCH_CHECK(argument.tensor.scalar_type() == other.tensor.scalar_type(), op, argument.name,
              " must have the dtype of ", other.name, " (", name_of(other.tensor.scalar_type()),
              "), but is ", name_of(argument.tensor.scalar_type()));
}

bool have_same_sizes(c10::SymIntArrayRef first, c10::SymIntArrayRef second) {
  const auto agree = [](const c10::SymInt& a, const c10::SymInt& b) {
    return a.sym_eq(b).expect_true(__FILE__, __LINE__);
  };
  return std::equal(first.begin(), first.end(), second.begin(), second.end(), agree);
}

void check_same_shape(Operator op, Named argument, Named other) {
  const c10::SymIntArrayRef sizes = argument.tensor.sym_sizes();
  const c10::SymIntArrayRef wanted = other.tensor.sym_sizes();
  TORCH_CHECK(have_same_sizes(sizes, wanted), op, argument.name, " must have the shape of ",
              other.name, " (", wanted, "), but has ", sizes);
}

void check_same_or_float32(Operator op, Named argument, Named other) {
  if (other.tensor.element_size() > 2) return check_same_dtype(op, argument, other);
  check_dtype(op, argument.name, argument.tensor.scalar_type(),
              {other.tensor.scalar_type(), at::kFloat});
}

void check_alike(Operator op, Named argument, Named other) {
  check_same_dtype(op, argument, other);
  check_same_device(op, argument, other);
  check_same_shape(op, argument, other);
}

}  // namespace opkiln::ops
