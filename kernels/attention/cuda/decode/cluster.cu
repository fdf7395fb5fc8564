// Decode in one launch, for few and short sequences with the same number of queries.
//
// A cluster takes one tile of rows, and its blocks divide the keys. Each runs its task as cuda/mainloop.cuh
// does, and leaves its part in shared memory. The cluster's warps then merge a row each.

#include "kernels/attention/cuda/merge.cuh"
#include "kernels/attention/cuda/mainloop.cuh"
#include "kernels/cuda/cluster.cuh"

namespace opkiln::kernels::attention {
namespace {

using Team = cuda::ClusterTeam;

template <int kElementBytes, int kDim>
struct Shape {
  static constexpr Tiling kTiling = decode_tiling(kElementBytes, kDim);
};

// Shares are whole multiples of what a warp takes from a tile.
__device__ __forceinline__ Task own_task(const Params& p, const Plan& plan, int rows) {
  const int index = Team::index();
  const int member = index % plan.team_size;
  Task task = whole_task(p, sequence_at(p, index / plan.team_size), member % p.kv_heads,
                         member / p.kv_heads * rows, rows);
  if (Team::size() == 1) return task;
  const int share = round_up<int>(ceil_div<unsigned>(task.keys.size(), Team::size()), 16);
  const int begin = lesser(task.keys.begin + Team::member() * share, task.keys.end);
  task.keys = {begin, lesser(begin + share, task.keys.end)};
  task.slot = 0;
  return task;
}

template <class T, int kDim>
__global__ void __launch_bounds__(Shape<sizeof(T), kDim>::kTiling.warps* cuda::kWarpSize, 2)
    decode_in_clusters(const __grid_constant__ Params p, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(cuda::kSlabAlignment) uint8_t shared[];
  constexpr Tiling kTiling = Shape<sizeof(T), kDim>::kTiling;
  cuda::release_next_kernel();
  prefetch_keys<T>(p, own_task(p, plan, kTiling.rows));  // a rehearsal, as in cuda/mainloop.cuh
  cuda::await_previous_kernel();

  // The part takes the place of the queries and, past what pool_warps uses, of the ring.
  Pass parts = plan.decode;
  parts.lse = reinterpret_cast<float*>(shared);
  parts.out = reinterpret_cast<float*>(shared + kTiling.tile_bytes()) - kTiling.rows * kDim;
  const Task task = own_task(p, plan, kTiling.rows);
  run_task<T, kDim, Shape<sizeof(T), kDim>>(p, parts, task, plan.is_aligned, shared);
  if (Team::size() == 1) return;

  Team::sync();
  const int warp = threadIdx.x / cuda::kWarpSize * Team::size() + Team::member();
  for (int row = warp; row < task.rows.count; row += kTiling.warps * Team::size()) {
    merge_row<T, 8>(p, task.rows.place(p, row), Team::size(), [&](int member) {
      return Part{Team::at(member, parts.lse + row), Team::at(member, parts.out + row * p.dim)};
    });
  }
  Team::meet();
}

}  // namespace

void launch_cluster_decode(const Params& p, const Plan& plan, Stream stream) {
  cuda::Floats::dispatch(p.dtype, [&]<class T>() {
    dispatch_dim(plan, [&]<int kDim>() {
      cuda::launch(decode_in_clusters<T, kDim>,
                   {.action = "flash_attention_paged",
                    .stream = stream,
                    .blocks = plan.decode.blocks,
                    .threads = Shape<sizeof(T), kDim>::kTiling.warps * cuda::kWarpSize,
                    .shared_bytes = plan.decode.shared_bytes,
                    .cluster_size = plan.cluster_size,
                    .starts_early = true},
                   p, plan);
    });
  });
}

}  // namespace opkiln::kernels::attention
