// The two CUDA paths, for cuda.cpp to choose between.
#pragma once

#include "kernels/sampling/plan.h"
#include "kernels/sampling/sampling.h"

namespace opkiln::kernels::sampling {

// Each takes `rows` rows from `first_row` on; a grid has fewer blocks than a batch may have rows.
void launch_blocks(const Params& params, const Plan& plan, int64_t first_row, int64_t rows,
                   Stream stream);
void launch_clusters(const Params& params, const Plan& plan, int64_t first_row, int64_t rows,
                     Stream stream);

// The largest cluster that the current device runs when each block takes all its shared memory.
int largest_cluster(const Gpu& gpu);

}  // namespace opkiln::kernels::sampling
