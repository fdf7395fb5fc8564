// A gated feed-forward layer (SwiGLU or GeGLU), with its norm before and its residual after.
#pragma once

#include <opkiln/llm/model.h>

#include "runtime/layers/linear.h"

namespace opkiln::runtime {

struct MlpOptions {
  const char* activation = "silu";
  const char* post_norm = nullptr;  // the file's name for a norm of the result
  bool has_merged_gate = false;     // whether `ffn_up` begins with the gate's rows
  bool is_shared_expert = false;
};

class Mlp {
 public:
  Mlp(Loader& loader, int layer, RmsNorm norm, int64_t width, int64_t hidden,
      const MlpOptions& options);

  // The residual may be undefined.
  at::Tensor operator()(const Pass& pass, const at::Tensor& input,
                        const at::Tensor& residual) const;
  at::Tensor operator()(const Pass& pass, const at::Tensor& stream) const {
    return (*this)(pass, stream, stream);
  }

  // Gate and up as one, and down, if those two weights are all that there is to it. Otherwise none.
  std::vector<Product> bare_products(const Pass& pass) const;

 private:
  const char* activation_;
  bool is_fused_ = false;  // whether gate and up are one weight, whose product applies the gate
  NormedLinear gate_and_up_;
  Linear down_;
  RmsNorm post_norm_;
};

}  // namespace opkiln::runtime
