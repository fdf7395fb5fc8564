// Loads and checks what drafts for a model: an MTP head, or a smaller model.
#pragma once

#include "runtime/layers/mtp.h"

namespace opkiln::runtime {

inline const MtpHead* as_mtp_head(const llm::Model& model) {
  return dynamic_cast<const MtpHead*>(model.parts().network.get());
}

// The one in the model's own file, if it has one and the file is still there.
std::optional<llm::Model> own_mtp_head(const llm::Model& model);

// Throws a c10::ValueError unless `drafter` can draft for `model`.
void check_drafter(const llm::Model& model, const llm::Model& drafter);

}  // namespace opkiln::runtime
