// Schemas, derivative and public functions of rotary embedding.

#include "ops/rope.h"

#include <opkiln/rope.h>

#include "registration/autograd.h"
#include "registration/in_place.h"
#include "registration/library.h"

namespace opkiln {

using at::Tensor;
using registration::call;

Tensor rope(const Tensor& input, const Tensor& positions, const Tensor& frequencies,
            bool interleaved) {
  return call<ops::rope>("opkiln::rope", input, positions, frequencies, interleaved);
}

Tensor rope_kv_cache_write(const Tensor& k_cache, const Tensor& v_cache, const Tensor& q,
                           const Tensor& k, const Tensor& v, const Tensor& slots,
                           const Tensor& positions, const Tensor& frequencies, bool interleaved,
                           const std::optional<Tensor>& q_norm, const std::optional<Tensor>& k_norm,
                           double epsilon, const std::optional<Tensor>& k_scale,
                           const std::optional<Tensor>& v_scale, bool normalize_v) {
  return call<ops::rope_kv_cache_write>("opkiln::rope_kv_cache_write", k_cache, v_cache, q, k, v,
                                        slots, positions, frequencies, interleaved, q_norm, k_norm,
                                        epsilon, k_scale, v_scale, normalize_v);
}

namespace registration {
namespace {

struct Rope : Derivative<Rope, rope> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& positions,
                        const Tensor& frequencies, bool interleaved) {
    Tensor output = compute(input, positions, frequencies, interleaved);
    context->save_for_backward(
        {positions, frequencies, frequencies.requires_grad() ? output : Tensor()});
    context->saved_data["interleaved"] = interleaved;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& positions = saved[0];
    const Tensor& frequencies = saved[1];
    const bool interleaved = context->saved_data["interleaved"].toBool();
    variable_list result(4);
    result[0] = opkiln::rope(grads[0], positions, frequencies.neg(), interleaved);
    if (context->needs_input_grad(2)) {
      // As its angle grows, a pair (a, b) moves along (-b, a).
      const c10::SymInt pairs = frequencies.sym_size(0);
      const auto member = [&](const Tensor& heads, int which) {
        const Tensor part = interleaved ? heads.slice_symint(-1, which, 2 * pairs, 2)
                                        : heads.narrow_symint(-1, which * pairs, pairs);
        return part.to(frequencies.scalar_type());
      };
      const Tensor slopes = member(grads[0], 1)
                                .mul(member(saved[2], 0))
                                .sub(member(grads[0], 0).mul(member(saved[2], 1)));
      result[2] =
          slopes.contiguous().sum(-2).mul(positions.unsqueeze(-1)).sum_to_size_symint({pairs});
    }
    return result;
  }
};

}  // namespace

void register_rope(torch::Library& library) {
  define<ops::rope>(
      library,
      "rope(Tensor input, Tensor positions, Tensor frequencies, bool interleaved=False) -> Tensor",
      Rope::kernel());
  define_in_place<ops::rope_kv_cache_write>(
      library,
      "rope_kv_cache_write(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor q, Tensor k, Tensor v, "
      "Tensor slots, Tensor positions, Tensor frequencies, bool interleaved=False, "
      "Tensor? q_norm=None, Tensor? k_norm=None, float epsilon=1e-06, Tensor? k_scale=None, "
      "Tensor? v_scale=None, bool normalize_v=False) -> Tensor");
}

}  // namespace registration
}  // namespace opkiln
