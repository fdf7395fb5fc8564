// Schemas and public functions of the gated delta net's operators, which have no derivatives.

#include "ops/linear_attention.h"

#include <opkiln/linear_attention.h>

#include "registration/in_place.h"
#include "registration/library.h"

namespace opkiln {

using at::Tensor;
using registration::call;

Tensor causal_conv1d(const Tensor& state, const Tensor& x, const Tensor& weight,
                     const StateSlots& slots, const std::optional<Tensor>& bias,
                     std::string_view activation) {
  return call<ops::causal_conv1d>("opkiln::causal_conv1d", state, x, weight, slots.slots,
                                  slots.cu_seqlens, slots.initial_slots, slots.checkpoints, bias,
                                  activation);
}

Tensor gated_delta_rule(const Tensor& state, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Tensor& g, const Tensor& beta, const StateSlots& slots,
                        const DeltaRuleOptions& options) {
  return call<ops::gated_delta_rule>(
      "opkiln::gated_delta_rule", state, q, k, v, g, beta, slots.slots, slots.cu_seqlens,
      slots.initial_slots, slots.checkpoints, options.scale, options.tiled, options.l2_norm,
      options.a, options.dt_bias, options.z, options.norm_weight, options.epsilon);
}

void registration::register_linear_attention(torch::Library& library) {
  define_in_place<ops::causal_conv1d>(
      library,
      "causal_conv1d(Tensor(a!) state, Tensor x, Tensor weight, Tensor slots, "
      "Tensor? cu_seqlens=None, Tensor? initial_slots=None, Tensor? checkpoints=None, "
      "Tensor? bias=None, str activation=\"silu\") -> Tensor");
  define_in_place<ops::gated_delta_rule>(
      library,
      "gated_delta_rule(Tensor(a!) state, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, "
      "Tensor slots, Tensor? cu_seqlens=None, Tensor? initial_slots=None, "
      "Tensor? checkpoints=None, float? scale=None, bool tiled=False, bool l2_norm=False, "
      "Tensor? a=None, Tensor? dt_bias=None, Tensor? z=None, Tensor? norm_weight=None, "
      "float epsilon=1e-06) -> Tensor");
}

}  // namespace opkiln
