// gguf_moe: a whole layer, from its norm and its router to the sum of its experts.

#include <ATen/ops/empty.h>

#include "kernels/moe/moe.h"
#include "ops/backend.h"
#include "ops/gguf/gguf.h"
#include "ops/moe/experts.h"
#include "ops/moe/moe.h"
#include "ops/operands.h"
#include "ops/rms_norm.h"

namespace opkiln::ops {
namespace {

using at::Tensor;

constexpr Operator kMoe{"gguf_moe"};
constexpr int kF32 = 0;  // ggml's id

struct Router {
  Tensor norm;
  Tensor own_norm;
  double epsilon;
  GgufWeight weight;
  Tensor bias;
  Tensor shared_gate;
};

struct Routed {
  Tensor normed;
  Tensor logits;
  Tensor shared_logits;
};

void check_vector(Named vector, const Tensor& x, const c10::SymInt& size) {
  if (!vector.tensor.defined()) return;
  check_same_or_float32(kMoe, vector, {"x", x});
  check_same_device(kMoe, vector, {"x", x});
  TORCH_CHECK(have_same_sizes(vector.tensor.sym_sizes(), {size}), kMoe, vector.name,
              " must have shape [", size, "], but has ", vector.tensor.sym_sizes());
}

GgufWeight check_matrix(Named data, int64_t type, const Tensor& x) {
  check_rank(kMoe, data.name, data.tensor, 2, "[rows, bytes_per_row]");
  check_same_device(kMoe, data, {"x", x});
  return {kMoe, data.tensor, type};
}

at::SymDimVector values_in(const GgufWeight& weight) {
  return {weight.data().sym_size(0), weight.columns()};
}

std::optional<SharedExpert> check_shared(const Tensor& x, at::TensorList data,
                                         at::IntArrayRef types, const Tensor& gate) {
  const size_t count = gate.defined() ? 2 : 0;
  TORCH_CHECK(data.size() == count && types.size() == count, kMoe,
              "a shared expert needs shared_gate, and shared_data and shared_types of length 2");
  if (count == 0) return std::nullopt;
  SharedExpert shared{check_matrix({{"shared_data", 0}, data[0]}, types[0], x),
                      check_matrix({{"shared_data", 1}, data[1]}, types[1], x)};
  const at::SymDimVector first = values_in(shared.gate_and_up);
  const at::SymDimVector down = values_in(shared.down);
  TORCH_CHECK(have_same_sizes(first, {down[1] * 2, x.sym_size(1)}) &&
                  have_same_sizes({down[0]}, {x.sym_size(1)}),
              kMoe,
              "shared_data must hold [2 * hidden, width] and [width, hidden] values, but holds ",
              c10::SymIntArrayRef(first), " and ", c10::SymIntArrayRef(down));
  return shared;
}

Tensor as_float32(const Tensor& vector) {
  return vector.defined() ? vector.to(at::kFloat) : vector;
}

Routed route_in_steps(const Tensor& x, const Router& router) {
  const Tensor wide = ops::rms_norm(x.to(at::kFloat), as_float32(router.own_norm), router.epsilon);
  const bool is_reused = x.scalar_type() == at::kFloat && router.own_norm.is_same(router.norm);
  Routed routed{is_reused ? wide : ops::rms_norm(x, router.norm, router.epsilon),
                ops::gguf_linear(wide, router.weight.data(), router.weight.layout().id,
                                 as_float32(router.bias), {}, {})};
  if (router.shared_gate.defined()) {
    routed.shared_logits =
        ops::gguf_linear(wide, as_float32(router.shared_gate).unsqueeze(0), kF32, {}, {}, {});
  }
  return routed;
}

Routed route_tokens(const Tensor& x, const Router& router) {
#if OPKILN_WITH_CUDA
  if (x.is_cuda() && x.element_size() == 2 && router.weight.layout().id == kF32 &&
      x.size(1) % 32 == 0) {
    const c10::cuda::CUDAGuard guard(x.device());
    Operands kept;
    const int64_t experts = router.weight.data().size(0);
    Routed routed{at::empty(x.sizes(), x.options()),
                  at::empty({x.size(0), experts}, x.options().dtype(at::kFloat)),
                  at::empty({x.size(0), 1}, x.options().dtype(at::kFloat))};
    run_on_current_gpu(kernels::moe::RouterParams{
        .dtype = dtype_of(x),
        .x = kept.data_of(x),
        .tokens = static_cast<int>(x.size(0)),
        .width = static_cast<int>(x.size(1)),
        .experts = static_cast<int>(experts),
        .norm = kept.norm_of(router.norm),
        .router_norm = kept.norm_of(router.own_norm),
        .epsilon = static_cast<float>(router.epsilon),
        .router = static_cast<const float*>(kept.data_of(router.weight.data())),
        .bias = static_cast<const float*>(kept.data_of(as_float32(router.bias))),
        .shared_gate = static_cast<const float*>(kept.data_of(as_float32(router.shared_gate))),
        .normed = routed.normed.mutable_data_ptr(),
        .logits = routed.logits.mutable_data_ptr<float>(),
        .shared_logits = routed.shared_logits.mutable_data_ptr<float>()});
    return routed;
  }
#endif
  return route_in_steps(x, router);
}

}  // namespace

Routing Routing::resolved() const {
  if (!logits.defined()) return *this;
  Routing chosen{.top_k = top_k};
  std::tie(chosen.weights, chosen.ids) = ops::moe_route(logits, top_k, /*renormalize=*/true);
  return chosen;
}

Tensor SharedExpert::apply(const Tensor& x, kernels::math::Activation activation) const {
  const Tensor hidden = gate_and_up.data().size(0) == 0
                            ? x.new_empty({x.size(0), 0})
                            : multiply_gated(x, {gate_and_up}, activation);
  return ops::gguf_linear(hidden, down.data(), down.layout().id, {}, {}, {});
}

Tensor gguf_moe(const Tensor& x, const Tensor& norm_weight, double epsilon, const Tensor& router,
                int64_t router_type, int64_t top_k, at::TensorList data, at::IntArrayRef types,
                std::optional<at::TensorList> biases, std::string_view activation,
                std::optional<at::TensorList> scales, const std::optional<Tensor>& residual,
                const std::optional<Tensor>& router_bias,
                const std::optional<Tensor>& router_norm_weight,
                std::optional<at::TensorList> shared_data, at::OptionalIntArrayRef shared_types,
                const std::optional<Tensor>& shared_gate) {
  check_float(kMoe, "x", x);
  ExpertLayer layer =
      check_layer(kMoe, x, data, types, biases.value_or(at::TensorList()), activation,
                  scales.value_or(at::TensorList()), residual.value_or(Tensor()));
  const bool has_own_norm = router_norm_weight.has_value() && router_norm_weight->defined();
  const Router first{.norm = norm_weight,
                     .own_norm = has_own_norm ? *router_norm_weight : norm_weight,
                     .epsilon = epsilon,
                     .weight = check_matrix({"router", router}, router_type, x),
                     .bias = router_bias.value_or(Tensor()),
                     .shared_gate = shared_gate.value_or(Tensor())};
  const c10::SymInt experts = data[0].sym_size(0);
  check_norm_settings(kMoe, {"x", x}, {"norm_weight", norm_weight}, epsilon);
  check_vector({"router_norm_weight", first.own_norm}, x, x.sym_size(1));
  check_vector({"router_bias", first.bias}, x, experts);
  check_vector({"shared_gate", first.shared_gate}, x, x.sym_size(1));
  TORCH_CHECK(have_same_sizes(values_in(first.weight), {experts, x.sym_size(1)}), kMoe,
              "router must hold [experts, width] values, which is [", experts, ", ", x.sym_size(1),
              "] here, but holds ", c10::SymIntArrayRef(values_in(first.weight)));
  check_top_k(kMoe, top_k, experts);
  check_count(kMoe, "tokens times top_k", x.sym_size(0) * top_k);
  layer.shared = check_shared(x, shared_data.value_or(at::TensorList()),
                              shared_types.value_or(at::IntArrayRef()), first.shared_gate);

  Tensor out = at::empty_symint(x.sym_sizes(), x.options());
  if (!has_work(out)) return out;
  const Routed routed = route_tokens(x, first);
  if (layer.shared) layer.shared->logits = routed.shared_logits;
  backend_for(x).run_layer(out, routed.normed, {.logits = routed.logits, .top_k = top_k}, layer);
  return out;
}

}  // namespace opkiln::ops
