// The CUDA kernels, for cuda.cpp to choose between.
#pragma once

#include "kernels/matmul/matmul.h"
#include "kernels/matmul/plan.h"

namespace opkiln::kernels::matmul {

void launch_plain(const Params& params, Stream stream);

// float32. With several splits, params.out takes their partial sums: [split, batch, m, n].
void launch_tiled(const Params& params, const TiledPlan& plan, Stream stream);

void launch_split_k_reduce(float* out, const float* partial, int64_t count, int64_t splits,
                           const Gpu& gpu, Stream stream);

// After launch_panels in float32: computes anew what has suspects, which are [split, batch, panel
// of a, panel of b].
void launch_repair(const Params& params, const Suspects* suspects, int64_t splits, Stream stream);

// A box within the whole product. It starts on a tile's corner.
struct Part {
  Shape start;
  Shape size;
};

// On wgmma: fill the panels of a part, and multiply them. Past the first part along K, results are
// added up. Splits are as for launch_tiled, and divide each part's K.
void launch_packing(const Params& params, const Part& part, void* a_panels, void* b_panels,
                    Stream stream);
void launch_panels(const Params& params, const Part& part, int64_t splits, const void* a_panels,
                   const void* b_panels, Suspects* suspects, const Gpu& gpu, Stream stream);

}  // namespace opkiln::kernels::matmul
