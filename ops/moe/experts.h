// Products with the experts that `ids` names, for each device. All tensors are real and have been
// checked, and `out` is dense and not empty.
#pragma once

#include "ops/gguf/gemm.h"

namespace opkiln::ops {

// Each token's experts: by ids and weights, or else the `top_k` of its float32 logits.
struct Routing {
  // With ids and weights.
  Routing resolved() const;

  at::Tensor ids;
  at::Tensor weights;
  at::Tensor logits;
  int64_t top_k;
};

// An MLP that every token takes, times the sigmoid of its float32 logit.
struct SharedExpert {
  at::Tensor apply(const at::Tensor& x, kernels::math::Activation activation) const;

  GgufWeight gate_and_up;  // in turn
  GgufWeight down;
  at::Tensor logits;  // [tokens, 1]
};

struct ExpertLayer {
  std::vector<WeightPart> parts;  // gate, up and down
  kernels::math::Activation activation;
  at::Tensor residual;  // or undefined
  std::optional<SharedExpert> shared;
};

struct ExpertBackend {
  void (*multiply)(const at::Tensor& out, const at::Tensor& x, const WeightPart& experts,
                   const at::Tensor& ids);
  void (*multiply_backward)(const at::Tensor& out, const at::Tensor& grad,
                            const GgufWeight& experts, const at::Tensor& ids);
  void (*run_layer)(const at::Tensor& out, const at::Tensor& x, const Routing& routing,
                    const ExpertLayer& layer);
};

extern const ExpertBackend kCpuExperts;
extern const ExpertBackend kCudaExperts;

inline const ExpertBackend& backend_for([[maybe_unused]] const at::Tensor& x) {
#if OPKILN_WITH_CUDA
  if (x.is_cuda()) return kCudaExperts;
#endif
  return kCpuExperts;
}

void check_top_k(Operator op, int64_t top_k, const c10::SymInt& experts);
// The checks that gguf_experts and gguf_moe have in common.
ExpertLayer check_layer(Operator op, const at::Tensor& x, at::TensorList data,
                        at::IntArrayRef types, at::TensorList biases, std::string_view activation,
                        at::TensorList scales, const at::Tensor& residual);

}  // namespace opkiln::ops
