#include "runtime/layers/expert_lora.h"

#include <opkiln/elementwise.h>
#include <opkiln/moe.h>

#include <algorithm>

namespace opkiln::runtime {

using at::Tensor;

ExpertLoraSite::ExpertLoraSite(Loader& loader, const std::string& name, const Shape& shape,
                               const std::vector<std::string>& parts, Weight pefts_scale)
    : site_(loader.lora_sites++) {
  LoraTarget target{.site = site_,
                    .site_rows = shape[1],
                    .row_step = 1,
                    .rows = shape[1],
                    .columns = shape[2],
                    .experts = shape[0],
                    .pefts_scale = pefts_scale};
  loader.lora_targets[name] = target;
  for (const std::string& part : parts) {
    target.rows = shape[1] / std::ssize(parts);
    loader.lora_targets[part] = target;
    target.first_row += target.rows;
  }
}

bool ExpertLoraSite::is_used(const Pass& pass) const {
  return std::ranges::any_of(pass.lora.adapters,
                             [&](const auto* factors) { return (*factors)[site_].a.numel() > 0; });
}

Tensor ExpertLoraSite::add(const Pass& pass, Tensor y, const Tensor& x, const Tensor& ids) const {
  const int64_t type = pass.dtype == at::kFloat ? 0 : pass.dtype == at::kHalf ? 1 : 30;  // ggml's
  for (int64_t place = 0; place < std::ssize(pass.lora.adapters); ++place) {
    const auto& [a, b] = (*pass.lora.adapters[place])[site_];
    if (a.numel() == 0) continue;
    const Tensor own =
        pass.lora.ids.defined() ? ids.masked_fill(pass.lora.ids.ne(place).unsqueeze(1), -1) : ids;
    y = vector_add(y, gguf_expert_linear(gguf_expert_linear(x, a, type, own), b, type, own));
  }
  return y;
}

}  // namespace opkiln::runtime
