// LoRA updates beside products with experts. An adapter has a pair of factors for each expert, and
// the operator for experts multiplies by those too.
#pragma once

#include "runtime/layers/pass.h"

namespace opkiln::runtime {

// Tensor cores take an expert's factors if their rank is a multiple of this.
inline constexpr int64_t kExpertRankStep = 16;

class ExpertLoraSite {
 public:
  // For the tensor `name` of [experts, rows, columns] values, which the file may hold as `parts`.
  ExpertLoraSite(Loader& loader, const std::string& name, const Shape& shape,
                 const std::vector<std::string>& parts = {}, Weight pefts_scale = {});

  bool is_used(const Pass& pass) const;
  // y and the updates for x, with the shapes that gguf_expert_linear gives and takes.
  at::Tensor add(const Pass& pass, at::Tensor y, const at::Tensor& x, const at::Tensor& ids) const;

 private:
  int site_;
};

}  // namespace opkiln::runtime
