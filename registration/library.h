// What the families share to define their operators and to call them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <string>
#include <utility>

namespace opkiln::registration {

void register_attention(torch::Library& library);
void register_cross_entropy(torch::Library& library);
void register_elementwise(torch::Library& library);
void register_gguf(torch::Library& library);
void register_linear_attention(torch::Library& library);
void register_lora(torch::Library& library);
void register_lora_training(torch::Library& library);
void register_matmul(torch::Library& library);
void register_moe(torch::Library& library);
void register_norm(torch::Library& library);
void register_optim(torch::Library& library);
void register_pooling(torch::Library& library);
void register_rope(torch::Library& library);
void register_sampling(torch::Library& library);
void register_softmax(torch::Library& library);

// In a build for the CPU alone, gives an operator a CUDA kernel that says what to do.
void refuse_cuda(torch::Library& library, const char* name);

// Defines an operator that is not random. `kImplementation` serves CPU, CUDA and Meta. Every
// operator states what autograd does with it, because the default would lose gradients silently.
template <auto kImplementation>
void define(torch::Library& library, const char* schema_text, torch::CppFunction&& autograd) {
  c10::FunctionSchema schema = torch::schema(schema_text);
  const std::string name = c10::toString(schema.operator_name());
  library.def(std::move(schema), {at::Tag::pt2_compliant_tag});
  const auto bind = [&](c10::DispatchKey key) {
    library.impl(name.c_str(), torch::dispatch(key, TORCH_FN(*kImplementation)));
  };
  bind(c10::DispatchKey::CPU);
  bind(c10::DispatchKey::Meta);
  if constexpr (OPKILN_WITH_CUDA) {
    bind(c10::DispatchKey::CUDA);
  } else {
    refuse_cuda(library, name.c_str());
  }
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd, std::move(autograd)));
}

// By its name, such as "opkiln::matmul" or "opkiln::kv_cache_write.combined".
c10::OperatorHandle find(const char* name);

// Calls, through the dispatcher, the operator that was defined with `kImplementation`.
template <auto kImplementation, class... Arguments>
auto call(const char* name, Arguments&&... arguments) {
  using Signature = std::remove_pointer_t<decltype(kImplementation)>;
  static const auto handle = find(name).typed<Signature>();
  return handle.call(std::forward<Arguments>(arguments)...);
}

}  // namespace opkiln::registration
