// The kernel of few_rows.cuh. A launch may hold two products, each on blocks of its own:
// llama.cpp's mixes give V a finer type than Q and K, and a launch for V alone would be nearly all
// latency.
//
// One kernel serves every format. A decode step then runs each format's code from one place, and
// stays within the instruction cache.

#include "kernels/gguf/few_rows.cuh"
#include "kernels/gguf/launchers.h"
#include "kernels/math/gguf/formats.h"

namespace opkiln::kernels::gguf {
namespace {

struct Work {
  Product product;
  FewRowsPlan plan;
};

struct Works {
  Work items[2];
  int first_blocks;
};

template <class Format, class T, int kXRows>
__device__ __forceinline__ void take_role(const Product& p, const FewRowsPlan& plan,
                                          const Assignment& mine, StepRing ring, RowNorm norm) {
  if constexpr (kIsQuantized<Format>) {
    const int warp = ptx::uniform_warp_index();
    if (warp < plan.warps()) return multiply_steps<Format, T, kXRows>(p, plan, mine, ring, norm);
    if (warp * cuda::kWarpSize >= plan.threads()) return;
#if __CUDA_ARCH__ >= 900
    if (plan.copies_in_bulk) {
      if (ptx::is_elected()) feed_steps<Format, T, true>(p, plan, mine, ring);
      return;
    }
#endif
    feed_steps<Format, T, false>(p, plan, mine, ring);
  }
}

template <class T, int kXRows, class... Format>
__device__ __forceinline__ void run_block(math::gguf::FormatList<Format...>, const Product& p,
                                          const FewRowsPlan& plan, int index) {
  extern __shared__ __align__(16) uint8_t shared[];
  const StepRing ring(shared, plan);
  const RowNorm norm(shared);
  ring.init();
  if (p.norm_weight != nullptr) norm.clear();
  __syncthreads();

  // The passes of one block are neighbours, so all but the first find the weight in L2.
  const int split = index & (plan.splits - 1);
  const int pass = index >> (plan.splits - 1);
  const int block = pass / plan.passes;
  const int first_x_row = pass % plan.passes * kXRows;
  const Assignment mine{
      .first_row =
          (block * plan.tiles + lesser(block, plan.longer_blocks)) * FewRowsPlan::kTileRows,
      .tiles = plan.tiles + (block < plan.longer_blocks),
      .first_x_row = first_x_row,
      .x_rows = lesser<int>(kXRows, p.rows - first_x_row),
      .split = split,
      .first_column = split * plan.split_columns,
      .end_column = lesser<int>((split + 1) * plan.split_columns, p.weight.columns)};

  (void)((p.weight.type == Format::kId &&
          (take_role<Format, T, kXRows>(p, plan, mine, ring, norm), true)) ||
         ...);
}

template <class T, int kXRows>
__global__ void __launch_bounds__(FewRowsPlan::most_threads(sizeof(T), ceil_div(kXRows, 8)), 1)
    multiply_few_rows(const __grid_constant__ Works works) {
  const bool is_second = blockIdx.x >= works.first_blocks;
  const Work& work = works.items[is_second];
  run_block<T, kXRows>(math::gguf::Formats{}, work.product, work.plan,
                       blockIdx.x - (is_second ? works.first_blocks : 0));
}

// A second plan without blocks stands for no product.
void launch_works(const Work& first, const Work& second, const Gpu& gpu, Stream stream) {
  const FewRowsPlan& plan = first.plan;
  const auto blocks_of = [](const FewRowsPlan& of) {
    return int64_t{of.blocks} * of.passes * of.splits;
  };
  cuda::Floats::dispatch(first.product.dtype, [&]<class T>() {
    auto* kernel = multiply_few_rows<T, 8>;
    if constexpr (sizeof(T) == 2) {
      if (plan.pairs == 1) kernel = multiply_few_rows<T, 2>;
      if (plan.octets == 2) kernel = multiply_few_rows<T, 16>;
    }
    cuda::launch(
        kernel,
        {.action = "gguf_linear",
         .stream = stream,
         .blocks = blocks_of(plan) + blocks_of(second.plan),
         .threads = greater(plan.threads(), second.plan.blocks > 0 ? second.plan.threads() : 0),
         .shared_bytes = greater(plan.shared_bytes, second.plan.shared_bytes),
         .cluster_size = plan.splits > 1 ? plan.splits : 0,
         .starts_early = gpu.hopper},
        Works{{first, second}, static_cast<int>(blocks_of(plan))});
  });
}

}  // namespace

void launch_few_rows(const Product& product, const FewRowsPlan& plan, const Gpu& gpu,
                     Stream stream) {
  launch_works({product, plan}, {}, gpu, stream);
}

void launch_few_rows(const ProductPair& pair, const PairPlan& plans, const Gpu& gpu,
                     Stream stream) {
  launch_works({pair.first, plans.first}, {pair.second, plans.second}, gpu, stream);
}

}  // namespace opkiln::kernels::gguf
