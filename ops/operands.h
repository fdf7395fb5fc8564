#pragma once

#include "kernels/norm/rms_norm.h"
#include "ops/backend.h"

namespace opkiln::ops {

// Keeps the dense, aligned operands of a launch alive.
class Operands {
 public:
  // Null for a tensor that is undefined.
  const void* data_of(const at::Tensor& tensor) {
    return tensor.defined() ? kept_.emplace_back(aligned_dense(tensor)).const_data_ptr() : nullptr;
  }

  kernels::norm::NormWeight norm_of(const at::Tensor& weight) {
    return {data_of(weight), weight.scalar_type() == at::kFloat};
  }

 private:
  c10::SmallVector<at::Tensor, 6> kept_;
};

}  // namespace opkiln::ops
