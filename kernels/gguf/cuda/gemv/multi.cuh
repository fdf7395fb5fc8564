// The GEMV kernel for several weights in one launch, each on blocks of its own. A mixed file has
// any types for Q, K and V, or for gate and up, and a launch for each would be mostly latency.
#pragma once

#include "kernels/gguf/cuda/gemv/mainloop.cuh"
#include "kernels/gguf/cuda/launchers.h"
#include "kernels/gguf/cuda/with_format.cuh"

namespace opkiln::kernels::gguf {

// Each part has all of its parameters here, since a merged copy in registers would spill.
struct GemvParts {
  int ends[MultiGemvParams::kMaxParts];  // of each part's blocks
  struct {
    int first_block;
    GemvPlan plan;
    GemmParams params;
  } parts[MultiGemvParams::kMaxParts];
};

template <int kXRows>
__global__ void __launch_bounds__(kMaxThreads<__nv_bfloat16, kXRows>, 1)
    multi_gemv(const __grid_constant__ GemvParts all) {
  int index = 0;
#pragma unroll
  for (int i = 0; i + 1 < MultiGemvParams::kMaxParts; ++i) index += blockIdx.x >= all.ends[i];
  const auto& part = all.parts[index];
  // Out of line, a main loop would read its parameters as global memory, which costs 2 us.
  with_format(
      part.params.weight.type, [&]<class Format>() __attribute__((always_inline)) {
        run_block<Format, __nv_bfloat16, kXRows>(part.params, part.plan,
                                                 blockIdx.x - part.first_block);
      });
}

template <int kXRows>
void launch_multi_gemv(const MultiGemvParams& params, const MultiGemvPlan& plans, const Gpu& gpu,
                       Stream stream) {
  cuda::Launch all = launch_for(plans[0], gpu, stream);
  all.blocks = 0;
  GemvParts parts{};
  for (size_t i = 0; i < plans.size(); ++i) {
    if (i < params.parts.size()) {
      const cuda::Launch own = launch_for(plans[i], gpu, stream);
      parts.parts[i] = {int(all.blocks), plans[i], params.parts[i]};
      all.blocks += own.blocks;
      all.threads = max(all.threads, own.threads);
      all.shared_bytes = max(all.shared_bytes, own.shared_bytes);
    }
    parts.ends[i] = all.blocks;
  }
  cuda::launch(multi_gemv<kXRows>, all, parts);
}

}  // namespace opkiln::kernels::gguf
