// The CUDA kernels for experts, for run.cpp. Each holds every format, and picks one as it runs.
#pragma once

#include "kernels/gguf/plan/experts.h"

namespace opkiln::kernels::gguf {

using ExpertLauncher = void(const ExpertParams& params, const Gpu& gpu, Stream stream);

template <DType kDType, int kWide>
ExpertLauncher launch_grouped_gemv;
ExpertLauncher launch_plain_experts;

}  // namespace opkiln::kernels::gguf
