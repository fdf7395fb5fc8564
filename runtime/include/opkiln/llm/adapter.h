// A LoRA adapter, which a request may name. It is never merged into the packed weights.
#pragma once

#include <opkiln/llm/model.h>

#include <map>

namespace opkiln::llm {

// It holds a copy of the factors, in the model's dtype and on its device, and never changes.
// Whatever would make its results differ from PEFT's is refused by name, with a gguf::Error.
class OPKILN_API Adapter {
 public:
  // From a folder that PEFT saved, or from llama.cpp's GGUF form.
  static Adapter load(const Model& model, const std::string& path);
  // From the text of an adapter_config.json, and tensors under PEFT's names.
  static Adapter from_peft(const Model& model, std::string_view config,
                           const std::map<std::string, at::Tensor>& tensors);

  // For the library's own use.
  struct Parts;
  explicit Adapter(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}
  const std::shared_ptr<const Parts>& parts() const { return parts_; }

 private:
  std::shared_ptr<const Parts> parts_;
};

}  // namespace opkiln::llm
