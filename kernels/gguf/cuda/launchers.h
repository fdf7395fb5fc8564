#pragma once

#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {

void launch_gemv(const GemmParams& product, const GemvPlan& plan, const Gpu& gpu, Stream stream);

// With more than one split, these two leave sums in the workspace for launch_split_k_reduce.
void launch_gemv(const DualGemmParams& dual, const DualPlan& plans, const Gpu& gpu, Stream stream);
void launch_mma_gemm(const GemmParams& product, const GemmPlan& plan, const Gpu& gpu,
                     Stream stream);
void launch_wgmma_gemm(const GemmParams& product, const GemmPlan& plan, const Gpu& gpu,
                       Stream stream);
void launch_split_k_reduce(const GemmParams& product, const GemmPlan& plan, const Gpu& gpu,
                           Stream stream);

}  // namespace opkiln::kernels::gguf
