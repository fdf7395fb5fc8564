#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

#include "ops/checks.h"

namespace opkiln::ops {

using MaybeTensor = std::optional<at::Tensor>;
using MaybeGenerator = std::optional<at::Generator>;

struct Filters {
  MaybeTensor temperature;
  MaybeTensor top_k;
  MaybeTensor top_p;
  MaybeTensor min_p;
};

// Checks a random operator's arguments under its own name, then draws one seed for each row.
at::Tensor draw_seeds(Operator op, Named scores, const Filters& filters,
                      const MaybeGenerator& generator);

// On a GPU the kernel can work out those same seeds itself, which saves a launch. That needs plain
// tensors: whatever traces the call must see the draw.
bool can_draw_directly(const at::Tensor& scores, const Filters& filters);
std::tuple<at::Tensor, at::Tensor> draw_directly(Operator op, Named scores, const Filters& filters,
                                                 const MaybeGenerator& generator, bool from_probs);

std::tuple<at::Tensor, at::Tensor> sample_seeded(const at::Tensor& scores, const at::Tensor& seed,
                                                 const MaybeTensor& offset,
                                                 const MaybeTensor& temperature,
                                                 const MaybeTensor& top_k, const MaybeTensor& top_p,
                                                 const MaybeTensor& min_p, bool from_probs);

at::Tensor sample_tokens_seeded(const at::Tensor& scores, const at::Tensor& seed,
                                const MaybeTensor& offset, const MaybeTensor& temperature,
                                const MaybeTensor& top_k, const MaybeTensor& top_p,
                                const MaybeTensor& min_p, bool from_probs);

at::Tensor filter_logits(const at::Tensor& logits, const MaybeTensor& temperature,
                         const MaybeTensor& top_k, const MaybeTensor& top_p,
                         const MaybeTensor& min_p);

}  // namespace opkiln::ops
