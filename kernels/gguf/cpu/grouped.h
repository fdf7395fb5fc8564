#pragma once

#include <span>

#include "kernels/gguf/gguf.h"

namespace opkiln::kernels::gguf {

// Products of any sizes, such as those of the chosen experts, shared out among the threads at once.
void run_cpu(std::span<const GemmParams> products);

}  // namespace opkiln::kernels::gguf
