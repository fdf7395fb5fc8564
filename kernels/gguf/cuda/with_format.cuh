// For a kernel that holds every format.
#pragma once

#include "kernels/gguf/cuda/built_formats.h"

namespace opkiln::kernels::gguf {

// Calls `body.operator()<Format>()` for the format with this id.
template <class Body, class... Format>
__device__ __forceinline__ void with_format(FormatList<Format...>, int type, Body body) {
  (void)((type == Format::kId && (body.template operator()<Format>(), true)) || ...);
}

template <class Body>
__device__ __forceinline__ void with_format(int type, Body body) {
  with_format(BuiltFormats(), type, body);
}

}  // namespace opkiln::kernels::gguf
