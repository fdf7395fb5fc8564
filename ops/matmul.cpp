#include "ops/matmul.h"

#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include <cmath>

#include "kernels/matmul/matmul.h"
#include "ops/backend.h"
#include "ops/checks.h"

namespace opkiln::ops {
namespace {

using at::Tensor;

// Returns false, having done nothing, for a product that ATen's BLAS or cuBLAS should compute.
bool run_own_kernel([[maybe_unused]] const Tensor& out, [[maybe_unused]] const Tensor& a,
                    [[maybe_unused]] const Tensor& b, [[maybe_unused]] bool is_plain) {
#if OPKILN_WITH_CUDA
  if (!out.is_cuda()) return false;
  const int64_t batch = out.dim() == 3 ? out.size(0) : 1;
  const auto batch_stride = [&](const Tensor& operand) {
    return batch > 1 ? operand.stride(0) : 0;
  };
  const kernels::matmul::Params params{
      .dtype = dtype_of(out),
      .shape = {batch, out.size(-2), out.size(-1), a.size(-1)},
      .a = {a.const_data_ptr(), batch_stride(a), a.stride(-2), a.stride(-1)},
      .b = {b.const_data_ptr(), batch_stride(b), b.stride(-1), b.stride(-2)},
      .out = out.mutable_data_ptr(),
      .is_plain = is_plain};
  const c10::cuda::CUDAGuard guard(out.device());
  if (prefers_cublas(params)) return false;
  run_on_current_gpu(params);
  return true;
#else
  return false;
#endif
}

Tensor multiply(Operator op, const Tensor& a, const Tensor& b, bool is_plain) {
  check_float_or_double(op, "a", a.scalar_type());
  check_same_dtype(op, {"b", b}, {"a", a});
  check_same_device(op, {"b", b}, {"a", a});
  TORCH_SYM_CHECK(a.sym_size(-1).sym_eq(b.sym_size(-2)), op,
                  "b must have as many rows as a has columns, but their shapes are ", b.sym_sizes(),
                  " and ", a.sym_sizes());

  at::SymDimVector shape(a.sym_sizes().begin(), a.sym_sizes().end());
  shape.back() = b.sym_size(-1);
  Tensor out = at::empty_symint(shape, a.options());
  if (!has_work(out)) return out;
  if (a.size(-1) == 0) return out.zero_();
  if (run_own_kernel(out, a, b, is_plain)) return out;
  out.dim() == 2 ? at::mm_out(out, a, b) : at::bmm_out(out, a, b);
  // On some AVX-512 processors ATen's bfloat16 product turns infinities into NaN.
  if (out.is_cpu() && out.scalar_type() == at::kBFloat16 && std::isnan(out.sum().item<float>()))
    out.copy_(multiply(op, a.to(at::kFloat), b.to(at::kFloat), is_plain));
  return out;
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b, bool use_tiled) {
  const Operator op{"matmul"};
  check_rank(op, "a", a, 2, "[m, k]");
  check_rank(op, "b", b, 2, "[k, n]");
  return multiply(op, a, b, !use_tiled);
}

Tensor batched_matmul(const Tensor& a, const Tensor& b) {
  const Operator op{"batched_matmul"};
  check_rank(op, "a", a, 3, "[batch, m, k]");
  check_rank(op, "b", b, 3, "[batch, k, n]");
  TORCH_SYM_CHECK(a.sym_size(0).sym_eq(b.sym_size(0)), op,
                  "b must have the batch size of a, but their shapes are ", b.sym_sizes(), " and ",
                  a.sym_sizes());
  return multiply(op, a, b, /*is_plain=*/false);
}

}  // namespace opkiln::ops
