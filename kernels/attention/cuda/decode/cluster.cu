// Decode in one launch, for few and short sequences with the same number of queries.
//
// A cluster takes one tile of rows, and its blocks divide the keys. Each runs its task as
// cuda/mainloop.cuh does, and leaves its part in shared memory. The cluster's warps then merge a
// row each.

#include "kernels/attention/cuda/mainloop.cuh"
#include "kernels/attention/cuda/merge.cuh"
#include "kernels/cuda/cluster.cuh"

namespace opkiln::kernels::attention {
namespace {

using Cluster = cuda::Cluster;

template <int kElementBytes, int kDim, bool kIsFloat8 = false>
struct Shape {
  static constexpr Tiling kTiling = decode_tiling(kElementBytes, kDim, kIsFloat8);
};

// Shares are whole multiples of the keys of one mma.
__device__ __forceinline__ Task own_task(const Params& p, const Plan& plan, int rows) {
  const int index = Cluster::index();
  const int head_tile = index % plan.blocks_per_split;
  Task task = whole_task(p, sequence_at(p, index / plan.blocks_per_split), head_tile % p.kv_heads,
                         head_tile / p.kv_heads * rows, rows);
  if (Cluster::size() == 1) return task;
  const int share = round_up<int>(ceil_div<unsigned>(task.keys.size(), Cluster::size()), 16);
  const int begin = min(task.keys.begin + Cluster::block_rank() * share, task.keys.end);
  task.keys = {begin, min(begin + share, task.keys.end)};
  task.slot = 0;
  return task;
}

template <class T, int kDim, bool kIsFloat8>
__global__ void __launch_bounds__(Shape<sizeof(T), kDim>::kTiling.warps* cuda::kWarpSize, 2)
    decode_in_clusters(const __grid_constant__ Params p, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(cuda::kSmemTileAlignment) uint8_t shared[];
  using Own = Shape<sizeof(T), kDim, kIsFloat8>;
  constexpr Tiling kTiling = Own::kTiling;
  cuda::pdl_trigger();
  prefetch_keys<T>(p, own_task(p, plan, kTiling.rows));  // a warm-up, as in cuda/mainloop.cuh
  cuda::pdl_wait();

  // The part takes the place of the queries and, past what merge_warps uses, of the pipeline.
  Pass parts = plan.decode;
  parts.lse = reinterpret_cast<float*>(shared);
  parts.out = reinterpret_cast<float*>(shared + kTiling.tile_bytes()) - kTiling.rows * kDim;
  const Task task = own_task(p, plan, kTiling.rows);
  run_task<T, kDim, Own, kIsFloat8>(p, parts, task, plan.is_aligned, shared,
                                    ptx::createpolicy(plan.reads_keys_once));
  if (Cluster::size() == 1) return;

  Cluster::sync();
  const int warp = threadIdx.x / cuda::kWarpSize * Cluster::size() + Cluster::block_rank();
  for (int row = warp; row < task.rows.count; row += kTiling.warps * Cluster::size()) {
    merge_row<T, 8>(p, task.rows.place(p, row), Cluster::size(), [&](int block_rank) {
      return Part{Cluster::at(block_rank, parts.lse + row),
                  Cluster::at(block_rank, parts.out + row * p.dim)};
    });
  }
  Cluster::sync_relaxed();
}

}  // namespace

void launch_cluster_decode(const Params& p, const Plan& plan, Stream stream) {
  cuda::Floats::dispatch(p.dtype, [&]<class T>() {
    dispatch_dim(plan, [&]<int kDim>() {
      cuda::launch(
          p.k.is_float8 ? decode_in_clusters<T, kDim, true> : decode_in_clusters<T, kDim, false>,
          {.action = "flash_attention_paged",
           .stream = stream,
           .blocks = plan.decode.blocks,
           .threads = Shape<sizeof(T), kDim>::kTiling.warps * cuda::kWarpSize,
           .shared_bytes = plan.decode.shared_bytes,
           .cluster_size = plan.cluster_size,
           .pdl = plan.pdl},
          p, plan);
    });
  });
}

}  // namespace opkiln::kernels::attention
