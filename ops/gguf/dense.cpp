#include "ops/gguf/dense.h"

#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>

#include "ops/matmul.h"

namespace opkiln::ops {
namespace {

using at::Tensor;

constexpr int64_t kPartRowStep = 128;

// opkiln's own product keeps float32 accuracy whatever torch's TF32 setting is.
bool uses_own_matmul(const Tensor& x) { return x.is_cuda() && x.scalar_type() == at::kFloat; }

// For a small 16-bit result cuBLAS may split K and, by torch's default, add the parts in 16
// bits. It does not when it is asked for float32.
bool needs_wide_result(const Tensor& out) {
  return out.element_size() == 2 && out.numel() < (int64_t{1} << 21);
}

// With few rows MKL's float32 is up to 1.3 times as fast if the weight is the left operand, which
// pays for transposing a result that the cache holds. Its float64 is slower that way.
bool suits_transposed_result(const Tensor& out) {
  return out.is_cpu() && out.scalar_type() == at::kFloat && out.size(0) <= 256 &&
         out.numel() <= (int64_t{1} << 21);
}

// Calls `body(first_row, dense)` for each part of the weight, in the dtype of x. Parts of equal
// size need the least buffer.
template <class Body>
void for_each_dense_part(const GgufWeight& weight, const Tensor& x, Body body) {
  const int64_t rows = weight.data().size(0);
  const int64_t columns = weight.columns().expect_int();
  const std::optional<Tensor> stored = weight.viewed_as(x.scalar_type());
  if (stored.has_value() && stored->is_contiguous() && !uses_own_matmul(x)) return body(0, *stored);

  // A weight that has to be copied first needs room for that too.
  const int64_t most = rows_per_part(x, weight.is_readable() ? columns : 2 * columns);
  const int64_t share =
      kernels::ceil_div(rows, kernels::max<int64_t>(kernels::ceil_div(rows, most), 1));
  const int64_t step = kernels::min(most, kernels::round_up(share, kPartRowStep));
  Tensor buffer;
  for (int64_t first = 0; first < rows; first += step) {
    if (stored.has_value()) {
      body(first, stored->slice(0, first, first + step));
      continue;
    }
    if (!buffer.defined()) {
      buffer = at::empty({kernels::min(step, rows), columns},
                         x.options().dtype(x.element_size() == 8 ? at::kFloat : x.scalar_type()));
    }
    const Tensor dense = buffer.slice(0, 0, rows - first);
    const GgufWeight part = weight.rows(first, step);
    part.dequantize_into(dense);
    const Tensor values = dense.to(x.scalar_type());
    body(first, part.scale().defined() ? values.mul_(part.scale().unsqueeze(1)) : values);
  }
}

// out += a * b, or out = a * b + bias.
void own_product(const Tensor& out, const Tensor& a, const Tensor& b, bool adds,
                 const Tensor& bias = {}) {
  const int64_t step = rows_per_part(a, kernels::max(b.size(0), b.size(1)));
  for (int64_t first = 0; first < a.size(0); first += step) {
    Tensor product = ops::matmul(a.slice(0, first, first + step), b, /*use_tiled=*/true);
    if (bias.defined()) product.add_(bias.dim() == 1 ? bias : bias.slice(0, first, first + step));
    const Tensor part = out.slice(0, first, first + step);
    adds ? part.add_(product) : part.copy_(product);
  }
}

}  // namespace

// cuBLAS likes parts large, and the CPU within its cache.
// The float32 product also needs room for packed operands and its result, and all must stay
// in 256 MB.
int64_t rows_per_part(const Tensor& x, int64_t columns) {
  const int64_t bytes = int64_t{x.is_cpu() ? 8 : x.element_size() == 2 ? 112 : 24} << 20;
  const int64_t rows = bytes / (columns * x.element_size());
  return rows > kPartRowStep ? rows / kPartRowStep * kPartRowStep : kernels::max<int64_t>(rows, 1);
}

void multiply_dense(const Tensor& out, const Tensor& x, const GgufWeight& weight,
                    const Tensor& bias) {
  for_each_dense_part(weight, x, [&](int64_t first, const Tensor& dense) {
    Tensor part = out.narrow(1, first, dense.size(0));
    const Tensor added = bias.defined() ? bias.narrow(-1, first, dense.size(0)) : bias;
    if (uses_own_matmul(x)) return own_product(part, x, dense.t(), /*adds=*/false, added);
    if (suits_transposed_result(part)) {
      const Tensor product = at::mm(dense, x.t()).t();
      bias.defined() ? at::add_out(part, product, added) : part.copy_(product);
      return;
    }
    if (needs_wide_result(part)) {
      const Tensor wide = at::mm(x, dense.t(), at::kFloat);
      part.copy_(bias.defined() ? wide.add_(added) : wide);
      return;
    }
    bias.defined() ? at::addmm_out(part, added, x, dense.t()) : at::mm_out(part, x, dense.t());
  });
}

void multiply_dense_to_float32(const Tensor& out, const Tensor& x, const GgufWeight& weight) {
  for_each_dense_part(weight, x, [&](int64_t first, const Tensor& dense) {
    Tensor part = out.narrow(1, first, dense.size(0));
    at::mm_out(part, x, dense.t(), at::kFloat);
  });
}

void multiply_dense_backward(Tensor results, const Tensor& grad, const GgufWeight& weight) {
  // Where they are wide enough for a GEMM, parts of the columns need no sum.
  constexpr int64_t kColumnStep = 256;
  const int64_t columns = results.size(1);
  const int64_t most = rows_per_part(grad, grad.size(1)) / kColumnStep * kColumnStep;
  if (grad.is_cuda() && grad.element_size() == 2 && weight.layout().is_quantized() &&
      most >= 4 * kColumnStep && most < columns && weight.is_readable()) {
    // Of equal widths and one more than must be, since a step of tuning has its peak of memory
    // here.
    const int64_t parts = kernels::ceil_div(columns, most) + 1;
    const int64_t step = kernels::round_up(kernels::ceil_div(columns, parts), kColumnStep);
    for (int64_t first = 0; first < columns; first += step)
      multiply_dense_backward(results.slice(1, first, first + step), grad,
                              weight.column_range(first, step));
    return;
  }
  // Parts add up in float32, so that their number adds no error.
  Tensor acc;
  for_each_dense_part(weight, grad, [&](int64_t first, const Tensor& dense) {
    const Tensor part = grad.narrow(1, first, dense.size(0));
    if (uses_own_matmul(grad)) return own_product(results, part, dense, /*adds=*/first > 0);
    if (dense.size(0) == weight.data().size(0) && grad.scalar_type() == results.scalar_type() &&
        !needs_wide_result(results)) {
      at::mm_out(results, part, dense);
      return;
    }
    if (first == 0)
      acc = at::zeros(results.sizes(),
                      grad.options().dtype(c10::promoteTypes(grad.scalar_type(), at::kFloat)));
    grad.element_size() == 2 ? at::addmm_out(acc, acc, part, dense, at::kFloat)
                             : acc.addmm_(part, dense);
  });
  if (acc.defined()) results.copy_(acc);
}

}  // namespace opkiln::ops
