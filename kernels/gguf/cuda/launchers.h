// The CUDA kernels, for run.cpp. The .cu.in files instantiate the templates.
#pragma once

#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {

template <class Plan>
using Launcher = void(const GemmParams& params, const Plan& plan, const Gpu& gpu, Stream stream);

template <class Format>
Launcher<GemvPlan> launch_gemv;

using MultiLauncher = void(const MultiGemvParams& params, const MultiGemvPlan& plans,
                           const Gpu& gpu, Stream stream);
template <int kXRows>
MultiLauncher launch_multi_gemv;

struct OneRowPlan;
using OneRowLauncher = void(const OneRowPlan& plan, const Gpu& gpu, Stream stream);
template <DType kDType>
OneRowLauncher launch_one_row;

// With several splits and no clusters, these two leave partial sums in the workspace for the third.
template <class Format>
Launcher<GemmPlan> launch_mma_gemm;
template <class Format>
Launcher<GemmPlan> launch_wgmma_gemm;
Launcher<GemmPlan> launch_split_k_reduce;

}  // namespace opkiln::kernels::gguf
