#include "ops/softmax.h"

#include "kernels/softmax/softmax.h"
#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/layout.h"

namespace opkiln::ops {
namespace {

using at::Tensor;

// `gradient` is undefined in the forward pass.
Tensor sweep(Operator op, Named values, const Tensor& gradient, int64_t dim) {
  const Tensor& x = values.tensor;
  check_float_or_double(op, values.name, x.scalar_type());
  if (gradient.defined()) check_alike(op, {"grad_output", gradient}, values);
  const int64_t rank = std::max<int64_t>(x.dim(), 1);
  TORCH_CHECK(dim >= -rank && dim < rank, op, "dim must be from ", -rank, " to ", rank - 1,
              ", but is ", dim);

  const at::DimVector order = memory_order(x.sym_sizes(), x, x);
  Tensor out = empty_in_order(x.sym_sizes(), order, x.options());
  if (!has_work(out)) return out;

  const Tensor dense = dense_in_order(x, order);
  const Tensor g = gradient.defined() ? dense_in_order(gradient, order) : dense;
  const auto [outer, middle, inner] = split_around((dim + rank) % rank, x.sizes(), order);
  run_on(x.device(),
         kernels::softmax::Params{
             .operands = {.dtype = dtype_of(x),
                          .lines = kernels::sweep::Lines::along_middle(outer, middle, inner),
                          .x = dense.const_data_ptr(),
                          .g = g.const_data_ptr(),
                          .out = out.mutable_data_ptr()},
             .is_backward = gradient.defined()});
  return out;
}

}  // namespace

Tensor softmax_forward(const Tensor& input, int64_t dim) {
  return sweep({"softmax_forward"}, {"input", input}, Tensor(), dim);
}

Tensor softmax_backward(const Tensor& grad_output, const Tensor& output, int64_t dim) {
  return sweep({"softmax_backward"}, {"output", output}, grad_output, dim);
}

}  // namespace opkiln::ops
