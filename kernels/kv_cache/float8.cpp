#include "kernels/kv_cache/float8.h"

#include <c10/util/Float8_e4m3fn.h>

#include <algorithm>
#include <cmath>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/types.h"

namespace opkiln::kernels::kv_cache {

void run_cpu(const Float8Rounding& p) {
  constexpr float kLargest = 448;
  cpu::Floats::dispatch(p.dtype, [&]<class T>() {
    cpu::parallel_for(p.tokens * p.heads, p.dim, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const auto* from = reinterpret_cast<const T*>(p.x.at(row / p.heads, row % p.heads));
        const float scale = p.scales[row % p.heads];
        for (int64_t i = 0; i < p.dim; ++i) {
          const float value = from[i];
          const float held =
              std::isfinite(value) ? std::clamp(value / scale, -kLargest, kLargest) : NAN;
          p.out[row * p.dim + i] = c10::Float8_e4m3fn(held).x;
        }
      }
    });
  });
}

}  // namespace opkiln::kernels::kv_cache
