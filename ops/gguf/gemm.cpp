#include "ops/gguf/gemm.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>

#include "kernels/gguf/cpu/grouped.h"
#include "kernels/gguf/plan/route.h"
#include "kernels/gguf/plan/transposed.h"
#include "ops/backend.h"
#include "ops/elementwise.h"
#include "ops/gguf/dense.h"
#include "ops/gguf/gguf.h"
#include "ops/rms_norm.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using kernels::gguf::GemmParams;
using kernels::gguf::Route;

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

const float* scale_of(const GgufWeight& weight) {
  return weight.scale().defined() ? weight.scale().const_data_ptr<float>() : nullptr;
}

Route route_for(const Tensor& x, const GgufWeight& weight) {
  const GemmParams outline{.weight = weight.for_kernels(),
                           .dtype = dtype_of(x),
                           .rows = x.size(0),
                           .scale = scale_of(weight)};
#if OPKILN_WITH_CUDA
  if (x.is_cuda()) {
    const c10::cuda::CUDAGuard guard(x.device());
    return cuda_route(outline, kernels::current_gpu());
  }
#endif
  return cpu_route(outline);
}

// The results start in column `first` of `out`, and the bias in column `first_of_bias`.
GemmParams describe(Route route, const Tensor& out, int64_t first, const Tensor& x,
                    const GgufWeight& weight, const Tensor& bias, int64_t first_of_bias,
                    MaybeGate gate = std::nullopt) {
  GemmParams params{
      .weight = weight.for_kernels(),
      .dtype = dtype_of(x),
      .route = route,
      .is_gated = gate.has_value(),
      .x = x.const_data_ptr(),
      .rows = x.size(0),
      .x_stride = x.size(0) > 1 ? x.stride(0) : x.size(1),
      .out = static_cast<std::byte*>(out.mutable_data_ptr()) + first * x.element_size(),
      .out_stride = out.stride(0),
      .scale = scale_of(weight),
      .has_constant_weight = weights_are_constant()};
  if (gate) params.gate = kernels::math::Gate<float>::of(*gate);
  if (bias.defined()) {
    params.bias =
        static_cast<const std::byte*>(bias.const_data_ptr()) + first_of_bias * x.element_size();
    params.bias_stride = bias.dim() == 2 ? bias.size(1) : 0;
  }
  return params;
}

// With a gate, the weight is readable.
void multiply_packed(Route route, const Tensor& out, const Tensor& x, const GgufWeight& weight,
                     const Tensor& bias, MaybeGate gate = std::nullopt) {
  const Tensor rows = with_aligned_rows(x);
  const Tensor added = dense_or_undefined(bias);
  if (weight.is_readable())
    return run_on(x.device(), describe(route, out, 0, rows, weight, added, 0, gate));
  const int64_t step = rows_per_part(x, 2 * x.size(1));
  for (int64_t first = 0; first < rows_of(weight); first += step) {
    const GgufWeight part = weight.rows(first, step).readable();
    GemmParams params = describe(route, out, first, rows, part, added, first);
    params.has_constant_weight = false;  // It is a new copy.
    run_on(x.device(), params);
  }
}

// Returns false, with nothing done, unless the kernels can do the norm for every part.
bool try_fused_norm([[maybe_unused]] const Tensor& out, [[maybe_unused]] const Tensor& x,
                    [[maybe_unused]] const Tensor& norm_weight, [[maybe_unused]] double epsilon,
                    [[maybe_unused]] const std::vector<WeightPart>& parts,
                    [[maybe_unused]] MaybeGate gate) {
#if OPKILN_WITH_CUDA
  using kernels::gguf::MultiGemvParams;
  constexpr int kMaxParts = MultiGemvParams::kMaxParts;
  if (!x.is_cuda()) return false;
  const c10::cuda::CUDAGuard guard(x.device());
  const kernels::Gpu gpu = kernels::current_gpu();
  c10::SmallVector<GemmParams, kMaxParts> gemvs;
  for (const WeightPart& part : parts) {
    if (!part.weight.is_readable()) return false;
    gemvs.push_back({.weight = part.weight.for_kernels(), .dtype = dtype_of(x), .rows = x.size(0)});
  }
  const bool is_one_launch = shares_launch(MultiGemvParams{gemvs}, gpu);
  if (!is_one_launch &&
      !std::ranges::all_of(gemvs, [&](const GemmParams& gemv) { return fuses_norm(gemv, gpu); }))
    return false;

  const Tensor rows = with_aligned_rows(x);
  const Tensor norm = aligned_dense(norm_weight);
  c10::SmallVector<Tensor, kMaxParts> biases;
  gemvs.clear();
  int64_t first = 0;
  for (const WeightPart& part : parts) {
    biases.push_back(dense_or_undefined(part.bias));
    GemmParams& params = gemvs.emplace_back(
        describe(Route::kGemv, out, first, rows, part.weight, biases.back(), 0, gate));
    params.norm_weight = norm.const_data_ptr();
    params.has_float32_norm = norm.scalar_type() == at::kFloat;
    params.epsilon = static_cast<float>(epsilon);
    first += rows_of(part.weight);
  }
  if (is_one_launch) {
    run_on_current_gpu(MultiGemvParams{gemvs});
  } else {
    std::ranges::for_each(gemvs, run_on_current_gpu<GemmParams>);
  }
  return true;
#else
  return false;
#endif
}

// Returns false, with nothing done, unless the packed kernel is the quicker.
bool try_transposed([[maybe_unused]] const Tensor& out, [[maybe_unused]] const Tensor& grad,
                    [[maybe_unused]] const GgufWeight& weight) {
#if OPKILN_WITH_CUDA
  if (!grad.is_cuda() || out.scalar_type() != grad.scalar_type()) return false;
  const c10::cuda::CUDAGuard guard(grad.device());
  const GemmParams outline{
      .weight = weight.for_kernels(), .dtype = dtype_of(grad), .rows = grad.size(0)};
  if (!suits_transposed(outline, kernels::current_gpu())) return false;
  const GgufWeight readable = weight.readable();
  const Tensor rows = aligned_dense(grad);
  run_on_current_gpu(kernels::gguf::TransposedParams{.weight = readable.for_kernels(),
                                                     .dtype = outline.dtype,
                                                     .grad = rows.const_data_ptr(),
                                                     .rows = static_cast<int>(outline.rows),
                                                     .out = out.mutable_data_ptr(),
                                                     .scale = scale_of(readable)});
  return true;
#else
  return false;
#endif
}

}  // namespace

bool& weights_are_constant() {
  static thread_local bool are_constant = false;
  return are_constant;
}

void multiply(const Tensor& out, const Tensor& x, const GgufWeight& weight, const Tensor& bias) {
  const Tensor rows = as_computed(x);
  const bool is_widened = rows.scalar_type() != x.scalar_type();
  const Tensor results = is_widened ? empty_rows(rows, out.size(1)) : out;
  if (const Route route = route_for(rows, weight); route == Route::kDense) {
    multiply_dense(results, rows, weight, as_computed(bias));
  } else {
    multiply_packed(route, results, rows, weight, as_computed(bias));
  }
  if (is_widened) out.copy_(results);
}

void multiply(const Tensor& out, const Tensor& x, const GgufWeight& weight, const Tensor& bias,
              const Tensor& residual) {
#if OPKILN_WITH_CUDA
  if (x.is_cuda() && x.size(0) == 1 && weight.is_readable()) {
    const c10::cuda::CUDAGuard guard(x.device());
    const Tensor row = with_aligned_rows(x);
    const Tensor added = bias.contiguous();
    GemmParams params = describe(route_for(x, weight), out, 0, row, weight, added, 0);
    params.residual = residual.const_data_ptr();
    if (fuses_residual(params, kernels::current_gpu())) return run_on_current_gpu(params);
  }
#endif
  multiply(out, x, weight, ops::vector_add(residual, bias.expand_as(residual)));
}

void multiply_together(std::span<const Product> products) {
  std::vector<GemmParams> packed;
  for (const auto& [out, x, part] : products) {
    if (route_for(x, part.weight) == Route::kDense) {
      multiply_dense(out, x, part.weight, part.bias);
    } else {
      packed.push_back(describe(Route::kGemv, out, 0, x, part.weight, part.bias, 0));
    }
  }
  kernels::gguf::run_cpu(packed);
}

Tensor multiply_gated(const Tensor& x, const WeightPart& part,
                      kernels::math::Activation activation) {
  const auto& [weight, bias] = part;
  const Route route = x.is_cuda() && weight.is_readable() ? route_for(x, weight) : Route::kDense;
  if (route != Route::kDense) {
    Tensor out = empty_rows(x, rows_of(weight) / 2);
    multiply_packed(route, out, x, weight, bias, activation);
    return out;
  }
  // This is a prompt's largest tensor. torch's allocator would keep one of each size, as the steps
  // of an engine grow by a few rows.
  const int64_t rows = x.size(0);
  const int64_t step = x.is_cuda() ? std::max<int64_t>(std::bit_floor<uint64_t>(rows) / 16, 1) : 1;
  const Tensor both =
      at::empty({kernels::round_up(rows, step), rows_of(weight)}, x.options()).narrow(0, 0, rows);
  multiply(both, x, weight, bias);
  return apply_gate(both.slice(1, 0, {}, 2), both.slice(1, 1, {}, 2), activation);
}

Tensor multiply_normed(const Tensor& x, const Tensor& norm_weight, double epsilon,
                       const std::vector<WeightPart>& parts, MaybeGate gate) {
  int64_t width = 0;
  for (const WeightPart& part : parts) width += rows_of(part.weight);
  Tensor out = empty_rows(x, gate ? width / 2 : width);
  if (try_fused_norm(out, x, norm_weight, epsilon, parts, gate)) return out;

  const Tensor normed = ops::rms_norm(x, norm_weight, epsilon);
  if (gate) {
    out.reset();
    return multiply_gated(normed, parts[0], *gate);
  }
  int64_t first = 0;
  for (const WeightPart& part : parts) {
    multiply(out.narrow(1, first, rows_of(part.weight)), normed, part.weight, part.bias);
    first += rows_of(part.weight);
  }
  return out;
}

void multiply_backward(const Tensor& out, const Tensor& grad, const GgufWeight& weight) {
  if (!try_transposed(out, grad, weight)) multiply_dense_backward(out, as_computed(grad), weight);
}

}  // namespace opkiln::ops
