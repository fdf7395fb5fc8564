// A SwiGLU feed-forward layer, with its norm before and its residual after.
#pragma once

#include <opkiln/llm/model.h>

#include "runtime/layers/linear.h"

namespace opkiln::runtime {

class Mlp {
 public:
  Mlp(Loader& loader, const llm::Config& config, int layer, const std::string& norm_name);

  at::Tensor operator()(const Pass& pass, const at::Tensor& stream) const;

 private:
  bool is_fused_ = false;  // whether gate and up are one weight, whose product applies the gate
  NormedLinear gate_and_up_;
  Linear down_;
};

}  // namespace opkiln::runtime
