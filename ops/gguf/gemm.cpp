#include "ops/gguf/gemm.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "ops/backend.h"
#include "ops/elementwise.h"
#include "ops/gguf/dense.h"
#include "ops/rms_norm.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using kernels::gguf::GemmParams;

int64_t rows_of(const GgufWeight& weight) { return weight.data().size(0); }

Tensor empty_rows(const Tensor& x, int64_t width) {
  return at::empty({x.size(0), width}, x.options());
}

// The CPU has no quick 16-bit arithmetic, so it computes in float32 and rounds once.
Tensor as_computed(const Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.element_size() == 2 ? tensor.to(at::kFloat)
                                                                           : tensor;
}

Tensor with_aligned_rows(const Tensor& x) {
  const bool is_aligned =
      x.stride(1) == 1 && x.stride(0) >= x.size(1) &&
      (reinterpret_cast<uintptr_t>(x.const_data_ptr()) | x.stride(0) * x.element_size()) % 16 == 0;
  return is_aligned ? x : aligned_dense(x);
}

Tensor dense_or_undefined(const Tensor& bias) { return bias.defined() ? bias.contiguous() : bias; }

GemmParams outline_of(const Tensor& x, const GgufWeight& weight) {
  return {.weight = weight.for_kernels(), .dtype = dtype_of(x), .rows = x.size(0)};
}

// The results start in column `first` of `out`, and the bias in column `first_of_bias`.
GemmParams describe(const Tensor& out, int64_t first, const Tensor& x, const GgufWeight& weight,
                    const Tensor& bias, int64_t first_of_bias) {
  GemmParams product = outline_of(x, weight);
  product.x = x.const_data_ptr();
  product.x_stride = x.size(0) > 1 ? x.stride(0) : x.size(1);
  product.out = static_cast<std::byte*>(out.mutable_data_ptr()) + first * x.element_size();
  product.out_stride = out.stride(0);
  if (bias.defined()) {
    product.bias =
        static_cast<const std::byte*>(bias.const_data_ptr()) + first_of_bias * x.element_size();
    product.bias_stride = bias.dim() == 2 ? bias.size(1) : 0;
  }
  return product;
}

bool has_kernel(const Tensor& x, const GgufWeight& weight) {
  const GemmParams product = outline_of(x, weight);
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

void multiply_packed(const Tensor& out, const Tensor& x, const GgufWeight& weight,
                     const Tensor& bias) {
  const Tensor rows = with_aligned_rows(x);
  const Tensor added = dense_or_undefined(bias);
  if (weight.is_readable()) return run_on(x.device(), describe(out, 0, rows, weight, added, 0));
  const int64_t step = rows_per_part(x, 2 * x.size(1));
  for (int64_t first = 0; first < rows_of(weight); first += step) {
    const GgufWeight part = weight.rows(first, step).readable();
    run_on(x.device(), describe(out, first, rows, part, added, first));
  }
}

// Returns false, with nothing done, unless the kernels can do the norm for every part.
bool try_norm_within_products([[maybe_unused]] const Tensor& out, [[maybe_unused]] const Tensor& x,
                              [[maybe_unused]] const Tensor& norm_weight,
                              [[maybe_unused]] double epsilon,
                              [[maybe_unused]] const std::vector<WeightPart>& parts,
                              [[maybe_unused]] bool is_gated) {
#if OPKILN_WITH_CUDA
  if (!x.is_cuda() || norm_weight.scalar_type() != x.scalar_type()) return false;
  const c10::cuda::CUDAGuard guard(x.device());
  const auto normalizes = [&](const WeightPart& part) {
    return part.weight.is_readable() && cuda_normalizes(outline_of(x, part.weight));
  };
  if (!std::all_of(parts.begin(), parts.end(), normalizes)) return false;

  const Tensor rows = with_aligned_rows(x);
  const Tensor norm = aligned_dense(norm_weight);
  c10::SmallVector<Tensor, 3> biases;
  c10::SmallVector<GemmParams, 3> products;
  int64_t first = 0;
  for (const WeightPart& part : parts) {
    biases.push_back(dense_or_undefined(part.bias));
    GemmParams& product =
        products.emplace_back(describe(out, first, rows, part.weight, biases.back(), 0));
    product.is_gated = is_gated;
    product.norm_weight = norm.const_data_ptr();
    product.epsilon = static_cast<float>(epsilon);
    first += rows_of(part.weight);
  }
  for (size_t i = 0; i < products.size(); ++i) {
    if (i + 1 < products.size()) {
      if (const kernels::gguf::DualGemmParams dual{products[i], products[i + 1]};
          cuda_takes(dual)) {
        run_on_current_gpu(dual);
        ++i;
        continue;
      }
    }
    run_on_current_gpu(products[i]);
  }
  return true;
#else
  return false;
#endif
}

}  // namespace

void multiply(const Tensor& out, const Tensor& x, const GgufWeight& weight, const Tensor& bias) {
  const Tensor rows = as_computed(x);
  const bool is_widened = rows.scalar_type() != x.scalar_type();
  const Tensor results = is_widened ? empty_rows(rows, out.size(1)) : out;
  (has_kernel(rows, weight) ? multiply_packed : multiply_dense)(results, rows, weight,
                                                                as_computed(bias));
  if (is_widened) out.copy_(results);
}

Tensor multiply_gated(const Tensor& x, const GgufWeight& weight) {
  if (x.is_cuda() && weight.is_readable() && has_kernel(x, weight)) {
    Tensor out = empty_rows(x, rows_of(weight) / 2);
    const Tensor rows = with_aligned_rows(x);
    GemmParams product = describe(out, 0, rows, weight, {}, 0);
    product.is_gated = true;
    run_on(x.device(), product);
    return out;
  }
  const Tensor both = empty_rows(x, rows_of(weight));
  multiply(both, x, weight, {});
  return ops::silu_mul(both.slice(1, 0, {}, 2), both.slice(1, 1, {}, 2));
}

Tensor multiply_normed(const Tensor& x, const Tensor& norm_weight, double epsilon,
                       const std::vector<WeightPart>& parts, bool is_gated) {
  int64_t width = 0;
  for (const WeightPart& part : parts) width += rows_of(part.weight);
  Tensor out = empty_rows(x, is_gated ? width / 2 : width);
  if (try_norm_within_products(out, x, norm_weight, epsilon, parts, is_gated)) return out;

  const Tensor normed = ops::rms_norm(x, norm_weight, epsilon);
  if (is_gated) {
    out.reset();
    return multiply_gated(normed, parts[0].weight);
  }
  int64_t first = 0;
  for (const WeightPart& part : parts) {
    multiply(out.narrow(1, first, rows_of(part.weight)), normed, part.weight, part.bias);
    first += rows_of(part.weight);
  }
  return out;
}

void multiply_backward(const Tensor& out, const Tensor& grad, const GgufWeight& weight) {
  multiply_dense_backward(out, as_computed(grad), weight);
}

}  // namespace opkiln::ops
