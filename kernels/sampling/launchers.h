// The two CUDA paths, for cuda.cpp to choose between.
#pragma once

#include "kernels/sampling/plan.h"
#include "kernels/sampling/sampling.h"

namespace opkiln::kernels::sampling {

// Takes `rows` rows from `first_row` on; a grid has fewer blocks than a batch may have rows.
using Launcher = void(const Params& params, const Plan& plan, int64_t first_row, int64_t rows,
                      Stream stream);

template <DType kDType>
Launcher launch_blocks;
template <DType kDType>
Launcher launch_clusters;
// Follows launch_clusters where the plan hands over.
void launch_conclude(const Params& params, int64_t first_row, int64_t rows, Stream stream);

}  // namespace opkiln::kernels::sampling
