// Products with a GGUF weight. Where no kernel reads the packed bytes, the weight is expanded a
// part at a time and multiplied as a dense matrix.

#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>

#include "ops/backend.h"
#include "ops/elementwise.h"
#include "ops/gguf.h"
#include "ops/gguf_weight.h"
#include "ops/matmul.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using kernels::gguf::Product;

// opkiln's own product keeps float32 accuracy whatever torch's TF32 setting is.
bool uses_own_matmul(const Tensor& x) { return x.is_cuda() && x.scalar_type() == at::kFloat; }

// For a small 16-bit result cuBLAS may split the depth and, by torch's default, add the parts in 16
// bits. It does not when it is asked for float32.
bool needs_wide_result(const Tensor& out) {
  return out.element_size() == 2 && out.numel() < (int64_t{1} << 21);
}

// How many rows of this length make one part. cuBLAS likes them large, and the CPU within its
// cache. The float32 product also needs room for packed factors and its result, and all must stay
// in 256 MB.
int64_t rows_per_part(const Tensor& x, int64_t columns) {
  const int64_t bytes = int64_t{x.is_cpu() ? 8 : x.element_size() == 2 ? 112 : 24} << 20;
  const int64_t rows = bytes / (columns * x.element_size());
  return rows > 128 ? rows / 128 * 128 : kernels::greater<int64_t>(rows, 1);
}

// Calls `body(first_row, dense)` for each part of the weight, in the dtype of x.
template <class Body>
void for_each_dense_part(const GgufWeight& weight, const Tensor& x, Body body) {
  const int64_t rows = weight.data().size(0);
  const int64_t columns = weight.columns().expect_int();
  const std::optional<Tensor> stored = weight.viewed_as(x.scalar_type());
  if (stored.has_value() && stored->is_contiguous() && !uses_own_matmul(x)) return body(0, *stored);

  // A weight that has to be copied first needs room for that too.
  const int64_t step = rows_per_part(x, weight.is_readable() ? columns : 2 * columns);
  Tensor buffer;
  for (int64_t first = 0; first < rows; first += step) {
    if (stored.has_value()) {
      body(first, stored->slice(0, first, first + step));
      continue;
    }
    if (!buffer.defined()) {
      buffer = at::empty({kernels::lesser(step, rows), columns},
                         x.options().dtype(x.element_size() == 8 ? at::kFloat : x.scalar_type()));
    }
    const Tensor dense = buffer.slice(0, 0, rows - first);
    weight.rows(first, step).expand_into(dense);
    body(first, dense.to(x.scalar_type()));
  }
}

// out += a * b, or out = a * b + bias.
void own_product(const Tensor& out, const Tensor& a, const Tensor& b, bool adds,
                 const Tensor& bias = {}) {
  const int64_t step = rows_per_part(a, kernels::greater(b.size(0), b.size(1)));
  for (int64_t first = 0; first < a.size(0); first += step) {
    Tensor product = ops::matmul(a.slice(0, first, first + step), b, /*use_tiled=*/true);
    if (bias.defined()) product.add_(bias);
    const Tensor part = out.slice(0, first, first + step);
    adds ? part.add_(product) : part.copy_(product);
  }
}

void multiply_dense(const Tensor& out, const Tensor& x, const GgufWeight& weight,
                    const Tensor& bias) {
  for_each_dense_part(weight, x, [&](int64_t first, const Tensor& dense) {
    Tensor part = out.narrow(1, first, dense.size(0));
    const Tensor added = bias.defined() ? bias.narrow(0, first, dense.size(0)) : bias;
    if (uses_own_matmul(x)) return own_product(part, x, dense.t(), /*adds=*/false, added);
    if (needs_wide_result(part)) {
      const Tensor wide = at::mm(x, dense.t(), at::kFloat);
      part.copy_(bias.defined() ? wide.add_(added) : wide);
      return;
    }
    bias.defined() ? at::addmm_out(part, added, x, dense.t()) : at::mm_out(part, x, dense.t());
  });
}

bool has_kernel(const Tensor& x, const GgufWeight& weight) {
  const Product product{.weight = weight.for_kernels(), .dtype = dtype_of(x), .rows = x.size(0)};
#if OPKILN_WITH_CUDA
  if (x.is_cuda()) {
    const c10::cuda::CUDAGuard guard(x.device());
    const bool suits_cublas =
        weight.layout().dtype == product.dtype &&
        (reinterpret_cast<uintptr_t>(product.weight.data) | product.weight.row_stride) % 16 == 0;
    return !suits_cublas && cuda_takes(product);
  }
#endif
  return cpu_takes(product);
}

// An `out` of half the width gets the gated product, for which the weight must be readable.
void multiply_packed(const Tensor& out, const Tensor& x, const GgufWeight& weight,
                     const Tensor& bias) {
  const bool has_aligned_rows =
      x.stride(1) == 1 && x.stride(0) >= x.size(1) &&
      (reinterpret_cast<uintptr_t>(x.const_data_ptr()) | x.stride(0) * x.element_size()) % 16 == 0;
  const Tensor rows = has_aligned_rows ? x : aligned_dense(x);
  const Tensor dense_bias = bias.defined() ? bias.contiguous() : bias;
  const int64_t weight_rows = weight.data().size(0);
  const int64_t step = weight.is_readable() ? weight_rows : rows_per_part(x, 2 * x.size(1));
  for (int64_t first = 0; first < weight_rows; first += step) {
    const GgufWeight part = weight.rows(first, step).readable();
    const int64_t skipped = first * x.element_size();
    run_on(
        x.device(),
        Product{.weight = part.for_kernels(),
                .dtype = dtype_of(x),
                .x = rows.const_data_ptr(),
                .rows = x.size(0),
                .x_stride = x.size(0) > 1 ? rows.stride(0) : x.size(1),
                .bias = bias.defined()
                            ? static_cast<const std::byte*>(dense_bias.const_data_ptr()) + skipped
                            : nullptr,
                .out = static_cast<std::byte*>(out.mutable_data_ptr()) + skipped,
                .out_stride = out.size(1),
                .is_gated = out.size(1) < weight_rows});
  }
}

// The CPU has no quick 16-bit arithmetic, so it computes in float32 and rounds once.
Tensor as_computed(const Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.element_size() == 2 ? tensor.to(at::kFloat)
                                                                           : tensor;
}

Tensor as_rows(const Tensor& tensor) {
  return tensor.dim() == 2 ? tensor : tensor.reshape({-1, tensor.size(-1)});
}

GgufWeight check_factors(Operator op, Named dense, const Tensor& data, int64_t type) {
  check_float_or_double(op, dense.name, dense.tensor.scalar_type());
  TORCH_CHECK(dense.tensor.dim() > 0, op, dense.name, " must be [..., features], but has shape []");
  check_rank(op, "data", data, 2, "[rows, bytes_per_row]");
  check_same_device(op, {"data", data}, dense);
  return {op, data, type};
}

GgufWeight check_linear(Operator op, const Tensor& x, const Tensor& data, int64_t type) {
  GgufWeight weight = check_factors(op, {"x", x}, data, type);
  TORCH_SYM_CHECK(x.sym_size(-1).sym_eq(weight.columns()), op, "x must end in the ",
                  weight.columns(), " values of a ", weight.layout().name,
                  " row of data, but has shape ", x.sym_sizes());
  return weight;
}

Tensor empty_with_width(const Tensor& like, c10::SymInt width) {
  at::SymDimVector shape(like.sym_sizes().begin(), like.sym_sizes().end());
  shape.back() = std::move(width);
  return at::empty_symint(shape, like.options());
}

}  // namespace

Tensor gguf_linear(const Tensor& x, const Tensor& data, int64_t type,
                   const std::optional<Tensor>& bias) {
  const Operator op{"gguf_linear"};
  const GgufWeight weight = check_linear(op, x, data, type);
  const Tensor added = bias.value_or(Tensor());
  if (added.defined()) {
    check_same_dtype(op, {"bias", added}, {"x", x});
    check_same_device(op, {"bias", added}, {"x", x});
    TORCH_CHECK(have_same_sizes(added.sym_sizes(), data.sym_sizes().slice(0, 1)), op,
                "bias must have one value for each of the ", data.sym_size(0),
                " rows of data, but has shape ", added.sym_sizes());
  }

  Tensor out = empty_with_width(x, data.sym_size(0));
  if (!has_work(out)) return out;
  if (x.size(-1) == 0) return added.defined() ? out.copy_(added) : out.zero_();
  const Tensor rows = as_computed(as_rows(x));
  const bool is_widened = rows.scalar_type() != x.scalar_type();
  const Tensor results = is_widened ? empty_with_width(rows, data.size(0)) : as_rows(out);
  (has_kernel(rows, weight) ? multiply_packed : multiply_dense)(results, rows, weight,
                                                                as_computed(added));
  if (is_widened) as_rows(out).copy_(results);
  return out;
}

Tensor gguf_gated_linear(const Tensor& x, const Tensor& data, int64_t type) {
  const Operator op{"gguf_gated_linear"};
  const GgufWeight weight = check_linear(op, x, data, type);
  TORCH_SYM_CHECK((data.sym_size(0) % 2).sym_eq(0), op,
                  "data must have the rows of gate and up in turn, but has ", data.sym_size(0),
                  " rows");
  if (x.is_meta()) return empty_with_width(x, data.sym_size(0) / 2);
  if (x.is_cuda() && x.numel() > 0 && data.numel() > 0 && weight.is_readable()) {
    if (const Tensor rows = as_rows(x); has_kernel(rows, weight)) {
      Tensor out = empty_with_width(x, data.size(0) / 2);
      multiply_packed(as_rows(out), rows, weight, {});
      return out;
    }
  }
  const Tensor both = gguf_linear(x, data, type, std::nullopt).unflatten(-1, {data.size(0) / 2, 2});
  return ops::silu_mul(both.select(-1, 0), both.select(-1, 1));
}

Tensor gguf_linear_backward(const Tensor& grad_output, const Tensor& data, int64_t type) {
  const Operator op{"gguf_linear_backward"};
  const GgufWeight weight = check_factors(op, {"grad_output", grad_output}, data, type);
  TORCH_SYM_CHECK(grad_output.sym_size(-1).sym_eq(data.sym_size(0)), op,
                  "grad_output must end in the ", data.sym_size(0), " rows of data, but has shape ",
                  grad_output.sym_sizes());

  Tensor out = empty_with_width(grad_output, weight.columns());
  if (!has_work(out)) return out;
  if (data.size(0) == 0) return out.zero_();
  const Tensor grad = as_computed(as_rows(grad_output));
  Tensor results = as_rows(out);
  // Parts add up in float32, so that their number adds no error.
  Tensor sums;
  for_each_dense_part(weight, grad, [&](int64_t first, const Tensor& dense) {
    const Tensor part = grad.narrow(1, first, dense.size(0));
    if (uses_own_matmul(grad)) return own_product(results, part, dense, /*adds=*/first > 0);
    if (dense.size(0) == data.size(0) && grad.scalar_type() == out.scalar_type() &&
        !needs_wide_result(out)) {
      at::mm_out(results, part, dense);
      return;
    }
    if (first == 0)
      sums = at::zeros(results.sizes(),
                       grad.options().dtype(c10::promoteTypes(grad.scalar_type(), at::kFloat)));
    grad.element_size() == 2 ? at::addmm_out(sums, sums, part, dense, at::kFloat)
                             : sums.addmm_(part, dense);
  });
  if (sums.defined()) results.copy_(sums);
  return out;
}

}  // namespace opkiln::ops
