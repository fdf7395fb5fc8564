// The schema and public function of the LoRA operator, which has no derivative.

#include "ops/lora.h"

#include <opkiln/lora.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "kernels/lora/lora.h"
#include "registration/library.h"

namespace opkiln {

static_assert(kMaxLoraAdapters == kernels::lora::kMaxAdapters);

at::Tensor lora_add(const at::Tensor& y, const at::Tensor& x, at::TensorList a, at::TensorList b,
                    const std::optional<at::Tensor>& ids,
                    const std::optional<at::Tensor>& norm_weight, double epsilon, bool gated) {
  return registration::call<ops::lora_add>("opkiln::lora_add", y, x, a, b, ids, norm_weight,
                                           epsilon, gated);
}

void registration::register_lora(torch::Library& library) {
  define<ops::lora_add>(
      library,
      "lora_add(Tensor y, Tensor x, Tensor[] a, Tensor[] b, Tensor? ids=None, "
      "Tensor? norm_weight=None, float epsilon=1e-06, bool gated=False) -> Tensor",
      torch::autograd::autogradNotImplementedFallback());
}

}  // namespace opkiln
