// Rounds new keys or values for a float8 (e4m3) cache.
#pragma once

#include "kernels/core/dtype.h"
#include "kernels/core/views.h"

namespace opkiln::kernels::kv_cache {

// out = x / scale, to the nearest. A finite value beyond +-448 is held there, and any other is NaN.
struct Float8Rounding {
  DType dtype;
  Vectors x;
  int64_t tokens;
  int64_t heads;
  int64_t dim;
  const float* scales;  // for each head
  uint8_t* out;         // dense
};

void run_cpu(const Float8Rounding& p);

}  // namespace opkiln::kernels::kv_cache
