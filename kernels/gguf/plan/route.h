// Which kernel multiplies by a packed weight. Every such choice is made here, from `weight`,
// `dtype` and `rows` alone.
#pragma once

#include "kernels/core/gpu.h"
#include "kernels/gguf/gguf.h"

namespace opkiln::kernels::gguf {

Route cpu_route(const GemmParams& params);
Route cuda_route(const GemmParams& params, const Gpu& gpu);

// For params that have their CUDA route: whether the kernel can apply an RMS norm to x.
bool fuses_norm(const GemmParams& params);
// For two that do.
bool shares_launch(const DualGemmParams& dual, const Gpu& gpu);

}  // namespace opkiln::kernels::gguf
