// Cross entropy of rows of logits, and its gradient.
#pragma once

#include "kernels/core/dtype.h"
#include "kernels/core/views.h"
#include "kernels/cpu/tier.h"

namespace opkiln::kernels::cross_entropy {

struct Params {
  DType dtype;  // float32 or float64
  int64_t rows;
  int64_t classes;  // positive
  void* logits;     // dense, and overwritten
  Indices labels;
  int64_t ignored_label;  // which gives zeros. Any other that is no class gives NaN.
  double softcap;         // if positive, a logit x counts as softcap * tanh(x / softcap)
  void* losses;
  // Of each row's loss, or null. It is `logits`, unless on CUDA it has 16 bits.
  void* gradient;
  DType gradient_dtype;
  float gradient_scale;  // 1 on the CPU
};

void run_cpu(const Params& params);
void run_cuda(const Params& params, Stream stream);

template <cpu::Tier kTier>
void run_tier(const Params& params);

}  // namespace opkiln::kernels::cross_entropy
