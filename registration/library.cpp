#include "registration/library.h"

#include <opkiln/build.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/version.h>

bool opkiln::has_cuda() { return OPKILN_WITH_CUDA; }

namespace opkiln::registration {
namespace {

// Throwing while a library loads would end the process, so a mismatch warns and defines nothing.
bool torch_matches_build() {
  const uint64_t running = aoti_torch_abi_version();
  const uint64_t major = running >> 56;
  const uint64_t minor = (running >> 48) & 0xff;
  if (major == TORCH_VERSION_MAJOR && minor == TORCH_VERSION_MINOR) return true;
  TORCH_WARN("opkiln was built for torch ", TORCH_VERSION_MAJOR, ".", TORCH_VERSION_MINOR,
             ", but torch ", major, ".", minor,
             " is running, so its operators are not available. Rebuild opkiln against this torch.");
  return false;
}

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
  if (!torch_matches_build()) return;
  register_attention(library);
  register_elementwise(library);
  register_gguf(library);
  register_matmul(library);
  register_norm(library);
  register_optim(library);
  register_pooling(library);
  register_rope(library);
  register_sampling(library);
  register_softmax(library);
}

}  // namespace opkiln::registration
