#pragma once

#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {

void launch_few_rows(const Product& product, const FewRowsPlan& plan, const Gpu& gpu,
                     Stream stream);

// With more than one split, these two leave sums in the workspace for launch_split_sum.
void launch_few_rows(const ProductPair& pair, const PairPlan& plans, const Gpu& gpu, Stream stream);
void launch_mma_tiles(const Product& product, const TilePlan& plan, const Gpu& gpu, Stream stream);
void launch_wgmma_tiles(const Product& product, const TilePlan& plan, const Gpu& gpu,
                        Stream stream);
void launch_split_sum(const Product& product, const TilePlan& plan, const Gpu& gpu, Stream stream);

}  // namespace opkiln::kernels::gguf
