// The CUDA kernels, for run.cpp. format.cu.in and format_sm90.cu.in instantiate the templates.
#pragma once

#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {

template <class Plan>
using Launcher = void(const GemmParams& params, const Plan& plan, const Gpu& gpu, Stream stream);

template <class Format>
Launcher<GemvPlan> launch_gemv;
void launch_dual_gemv(const DualGemmParams& dual, const DualPlan& plans, const Gpu& gpu,
                      Stream stream);

// With more than one split, these two leave partial sums in the workspace for the third.
template <class Format>
Launcher<GemmPlan> launch_mma_gemm;
template <class Format>
Launcher<GemmPlan> launch_wgmma_gemm;
Launcher<GemmPlan> launch_split_k_reduce;

}  // namespace opkiln::kernels::gguf
