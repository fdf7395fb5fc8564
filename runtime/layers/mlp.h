// A SwiGLU feed-forward layer, with its norm before and its residual after.
#pragma once

#include <opkiln/llm/model.h>

#include "runtime/layers/linear.h"

namespace opkiln::runtime {

class Mlp {
 public:
  Mlp(Loader& loader, int layer, RmsNorm norm, int64_t width, int64_t hidden,
      bool is_shared_expert = false);

  // The residual may be undefined.
  at::Tensor operator()(const Pass& pass, const at::Tensor& input,
                        const at::Tensor& residual) const;
  at::Tensor operator()(const Pass& pass, const at::Tensor& stream) const {
    return (*this)(pass, stream, stream);
  }

 private:
  bool is_fused_ = false;  // whether gate and up are one weight, whose product applies the gate
  NormedLinear gate_and_up_;
  Linear down_;
};

}  // namespace opkiln::runtime
