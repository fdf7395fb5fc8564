#include "registration/library.h"

#include <opkiln/build.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/version.h>

bool opkiln::has_cuda() { return OPKILN_WITH_CUDA; }

namespace opkiln::registration {
namespace {

std::string running_torch() {
  const uint64_t version = aoti_torch_abi_version();
  return c10::str(version >> 56, ".", (version >> 48) & 0xff);
}

std::string built_torch() { return c10::str(TORCH_VERSION_MAJOR, ".", TORCH_VERSION_MINOR); }

void explain_cpu_build(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, op.schema().name(),
      ": got a CUDA tensor, but this opkiln was built for the CPU only. Build it again on this "
      "machine, or with the card named in OPKILN_CUDA_ARCHITECTURES.");
}

}  // namespace

void refuse_cuda(torch::Library& library, const char* name) {
  library.impl(name,
               torch::dispatch(c10::DispatchKey::CUDA,
                               torch::CppFunction::makeFromBoxedFunction<explain_cpu_build>()));
}

c10::OperatorHandle find(const char* name) {
  const c10::OperatorName parsed = torch::jit::parseName(name);
  return c10::Dispatcher::singleton().findSchemaOrThrow(parsed.name.c_str(),
                                                        parsed.overload_name.c_str());
}

TORCH_LIBRARY(opkiln, library) {
  // Throwing while a library loads would end the process.
  if (!matches_torch()) {
    TORCH_WARN(
        "opkiln was built for torch ", built_torch(), ", but torch ", running_torch(),
        " is running, so its operators are not available. Rebuild opkiln against this torch.");
    return;
  }
  register_attention(library);
  register_cross_entropy(library);
  register_elementwise(library);
  register_gguf(library);
  register_linear_attention(library);
  register_lora(library);
  register_lora_training(library);
  register_matmul(library);
  register_moe(library);
  register_norm(library);
  register_optim(library);
  register_pooling(library);
  register_rope(library);
  register_sampling(library);
  register_softmax(library);
}

}  // namespace opkiln::registration

bool opkiln::matches_torch() {
  return registration::running_torch() == registration::built_torch();
}
