#pragma once

#include <opkiln/export.h>

namespace opkiln {

// Whether this build of the library has CUDA kernels.
OPKILN_API bool has_cuda();

}  // namespace opkiln
