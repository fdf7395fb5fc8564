#include "ops/layout.h"

#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <numeric>

#include "ops/backend.h"

namespace opkiln::ops {
namespace {

// A size that is not known until run time counts as more than 1, as it does for torch.
bool is_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

// Dimensions are matched from the right, and missing ones have size 1.
c10::SymInt size_at(const at::Tensor& tensor, int64_t dim, int64_t rank) {
  const int64_t own = dim - (rank - tensor.dim());
  return own < 0 ? 1 : tensor.sym_size(own);
}

}  // namespace

at::SymDimVector broadcast_shape(Operator op, Named a, Named b) {
  const int64_t rank = std::max(a.tensor.dim(), b.tensor.dim());
  at::SymDimVector shape;
  for (int64_t dim = 0; dim < rank; ++dim) {
    const c10::SymInt first = size_at(a.tensor, dim, rank);
    const c10::SymInt second = size_at(b.tensor, dim, rank);
    if (!is_one(first) && !is_one(second)) {
      TORCH_SYM_CHECK(first.sym_eq(second), op, b.name, " must broadcast with ", a.name,
                      ", but their shapes are ", b.tensor.sym_sizes(), " and ",
                      a.tensor.sym_sizes());
    }
    shape.push_back(is_one(first) ? second : first);
  }
  return shape;
}

at::DimVector memory_order(c10::SymIntArrayRef shape, const at::Tensor& a, const at::Tensor& b) {
  const auto rank = static_cast<int64_t>(shape.size());
  at::DimVector order(rank);
  std::iota(order.begin(), order.end(), 0);

  // Dimensions of size 1 have arbitrary strides, so they keep their places.
  at::DimVector places;
  std::copy_if(order.begin(), order.end(), std::back_inserter(places),
               [&](int64_t dim) { return !is_one(shape[dim]); });

  for (const at::Tensor* operand : {&a, &b}) {
    const auto stride = [&](int64_t dim) { return operand->sym_stride(dim - rank); };
    const auto is_broadcast = [&](int64_t dim) {
      return is_one(size_at(*operand, dim, rank)) || TORCH_GUARD_OR_FALSE(stride(dim).sym_eq(0));
    };
    if (std::any_of(places.begin(), places.end(), is_broadcast)) continue;

    // An insertion sort: stable, and it compares only neighbours when they are already in order.
    for (size_t next = 1; next < places.size(); ++next) {
      for (size_t i = next; i > 0; --i) {
        int64_t& outer = order[places[i - 1]];
        int64_t& inner = order[places[i]];
        if (!TORCH_GUARD_OR_FALSE(stride(outer).sym_lt(stride(inner)))) break;
        std::swap(outer, inner);
      }
    }
    break;
  }
  return order;
}

at::Tensor empty_in_order(c10::SymIntArrayRef shape, at::IntArrayRef order,
                          at::TensorOptions options) {
  at::SymDimVector strides(shape.size());
  c10::SymInt stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= shape[*dim].max(1);
  }
  return at::empty_strided_symint(shape, strides, options);
}

at::Tensor dense_in_order(const at::Tensor& tensor, at::IntArrayRef order) {
  return aligned_dense(std::ranges::is_sorted(order) ? tensor : tensor.permute(order));
}

Thirds split_around(int64_t dim, at::IntArrayRef shape, at::IntArrayRef order) {
  Thirds thirds{1, 1, 1};
  int64_t* side = &thirds.outer;
  for (const int64_t next : order) {
    if (next == dim) {
      thirds.middle = shape[next];
      side = &thirds.inner;
    } else {
      *side *= shape[next];
    }
  }
  return thirds;
}

}  // namespace opkiln::ops
