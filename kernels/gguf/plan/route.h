// Which kernel multiplies by a packed weight. Every such choice is made here, from `weight`,
// `scale`, `dtype` and `rows` alone.
#pragma once

#include "kernels/core/gpu.h"
#include "kernels/gguf/gguf.h"

namespace opkiln::kernels::gguf {

Route cpu_route(const GemmParams& params);
Route cuda_route(const GemmParams& params, const Gpu& gpu);

// Whether the CUDA GEMM has tiles of so many rows of x.
bool has_gemm_tile(int x_rows, const Gpu& gpu);

// Whether the CUDA GEMV should take it with an RMS norm of x inside.
bool fuses_norm(const GemmParams& params, const Gpu& gpu);
// The same for all parts in one launch.
bool shares_launch(const MultiGemvParams& params, const Gpu& gpu);
// Whether its kernel can add a residual besides the bias. It needs all of `params`.
bool fuses_residual(const GemmParams& params, const Gpu& gpu);

}  // namespace opkiln::kernels::gguf
