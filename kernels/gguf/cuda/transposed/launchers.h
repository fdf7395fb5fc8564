// The kernels of the backward pass, for run.cpp. Each holds every format, and picks one as it runs.
#pragma once

#include "kernels/gguf/plan/transposed.h"

namespace opkiln::kernels::gguf {

// With more than one split, they leave partial sums in the workspace for the split-K reduction.
using TransposedLauncher = void(const TransposedParams& params, const TransposedPlan& plan,
                                const Gpu& gpu, Stream stream);

TransposedLauncher launch_mma_transposed;
TransposedLauncher launch_wgmma_transposed;

}  // namespace opkiln::kernels::gguf
