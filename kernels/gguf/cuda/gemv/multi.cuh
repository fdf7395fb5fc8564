// The GEMV kernel for several weights in one launch, each on blocks of its own. A mixed file has
// any types for Q, K and V, or for gate and up, and a launch for each would be mostly latency.
#pragma once

#include "kernels/gguf/cuda/built_formats.h"
#include "kernels/gguf/cuda/gemv/mainloop.cuh"
#include "kernels/gguf/cuda/launchers.h"

namespace opkiln::kernels::gguf {

// What differs between the GEMVs of a launch.
struct GemvPart {
  Weight weight;
  const void* bias;
  const float* scale;
  void* out;
  GemvPlan plan;
  int first_block;
};

struct GemvParts {
  int ends[MultiGemvParams::kMaxParts];  // of each part's blocks
  GemvPart parts[MultiGemvParams::kMaxParts];
};

template <int kXRows, class... Format>
__device__ __forceinline__ void run_block_of(FormatList<Format...>, const GemmParams& p,
                                             const GemvPlan& plan, int index) {
  (void)((p.weight.type == Format::kId &&
          (run_block<Format, __nv_bfloat16, kXRows>(p, plan, index), true)) ||
         ...);
}

template <int kXRows>
__global__ void __launch_bounds__(kMaxThreads<__nv_bfloat16, kXRows>, 1)
    multi_gemv(const __grid_constant__ GemmParams common, const __grid_constant__ GemvParts all) {
  int index = 0;
#pragma unroll
  for (int i = 0; i + 1 < MultiGemvParams::kMaxParts; ++i) index += blockIdx.x >= all.ends[i];
  const GemvPart& part = all.parts[index];
  GemmParams p = common;
  p.weight = part.weight;
  p.weight.columns = common.weight.columns;
  p.bias = part.bias;
  p.scale = part.scale;
  p.out = part.out;
  const GemvPlan plan = part.plan;
  run_block_of<kXRows>(BuiltFormats(), p, plan, blockIdx.x - part.first_block);
}

template <int kXRows>
void launch_multi_gemv(const MultiGemvParams& params, const MultiGemvPlan& plans, const Gpu& gpu,
                       Stream stream) {
  cuda::Launch all = launch_for(plans[0], gpu, stream);
  all.blocks = 0;
  GemvParts parts{};
  for (size_t i = 0; i < plans.size(); ++i) {
    if (i < params.parts.size()) {
      const GemmParams& p = params.parts[i];
      const cuda::Launch own = launch_for(plans[i], gpu, stream);
      parts.parts[i] = {p.weight, p.bias, p.scale, p.out, plans[i], int(all.blocks)};
      all.blocks += own.blocks;
      all.threads = max(all.threads, own.threads);
      all.shared_bytes = max(all.shared_bytes, own.shared_bytes);
    }
    parts.ends[i] = all.blocks;
  }
  cuda::launch(multi_gemv<kXRows>, all, params.parts[0], parts);
}

}  // namespace opkiln::kernels::gguf
