#pragma once

#include <opkiln/export.h>

namespace opkiln {

// Whether this build of the library has CUDA kernels.
OPKILN_API bool has_cuda();
// Whether the running torch is the one that it was built for. If not, it defines no operator.
OPKILN_API bool matches_torch();

}  // namespace opkiln
