// Adds up the accumulators of the GEMV's warps, and of a cluster's blocks, for the epilogue.
#pragma once

#include "kernels/cuda/ptx/cluster.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/gguf/cuda/epilogue.cuh"
#include "kernels/gguf/cuda/gemv/producer.cuh"
#include "kernels/gguf/cuda/gemv/rms_norm.cuh"

namespace opkiln::kernels::gguf {

// For each tile, pair of rows of x and term, the four results of eight lanes. Only pairs that exist
// have a place, which leaves more room for the pipeline.
class WarpAccumulators {
 public:
  using Four = cuda::Pack<float>;

  __device__ WarpAccumulators(uint8_t* shared, const GemvPlan& plan)
      : all_(reinterpret_cast<Four*>(shared)), plan_(plan) {}

  __device__ bool has(int n8) const { return own_x_pair(n8) < plan_.x_pairs; }
  __device__ Four& at(int tile, int term, int n8) const {
    return first(tile, threadIdx.x / 4, own_x_pair(n8))[kLanes * term];
  }

  // For TwoRowMma, whose lanes have one value each.
  __device__ float& single(int tile, int term) const {
    return all_[(tile * plan_.terms + term) * kLanes + threadIdx.x / 4 % kLanes]
        .values[threadIdx.x % 4];
  }

  // The first term's accumulators for one row of a tile with a pair of rows of x.
  __device__ float2* column(int tile, unsigned row, int pair) const {
    return reinterpret_cast<float2*>(first(tile, row, pair)) + row / kLanes;
  }

  template <int kMaxWarps>
  __device__ __forceinline__ float2 total(const float2* column) const {
    float2 acc[2] = {};
#pragma unroll
    for (int term = 0; term < kMaxWarps; ++term) {
      const float2 more = term < plan_.terms ? column[2 * kLanes * term] : float2{};
      acc[term % 2] = term < 2 ? more : add(acc[term % 2], more);
    }
    return add(acc[0], acc[1]);
  }

 private:
  static constexpr unsigned kLanes = 8;

  __device__ static int own_x_pair(int n8) { return 4 * n8 + threadIdx.x % 4; }
  // The lanes are rotated to avoid bank conflicts.
  __device__ Four* first(int tile, unsigned row, unsigned pair) const {
    return all_ + (tile * plan_.x_pairs + pair) * plan_.terms * kLanes + (row + pair * 2) % kLanes;
  }

  Four* all_;
  const GemvPlan& plan_;
};

// The next kernel waits for this, so it is short and spread thinly. A thread adds up one weight row
// of some tiles for two rows of x. It then trades with its neighbour, since the epilogue wants two
// weight rows for one row of x. The two blocks of a cluster take the tiles in turn.
template <class T, int kMaxWarps>
class GemvReduction {
 public:
  // Asks for the first tile's bias, which would otherwise hold up the block's end.
  __device__ GemvReduction(const GemmParams& p, const GemvPlan& plan, const GemvJob& job)
      : p_(p), plan_(plan), job_(job) {
    if (p.bias != nullptr) load_bias(first_tile(job.split));
  }

  // By all consumer warps, once their accumulators are complete.
  __device__ __forceinline__ void store(WarpAccumulators acc, FusedRmsNorm norm) {
    ptx::bar_sync(plan_.warps() * cuda::kWarpSize);
    if (plan_.splits > 1) share(acc);
    float2 scales = {1, 1};
    int tile = first_tile(job_.split);
    if (p_.norm_weight != nullptr) {
      float2 squares = FusedRmsNorm::total(norm.column(pair()));
      if (plan_.splits > 1)
        squares = add(squares, FusedRmsNorm::total(in_other_block(norm.column(pair()))));
      scales = FusedRmsNorm::scales(p_, squares);
    }
#pragma unroll 1
    while (__any_sync(cuda::kAllLanes, x_rows_in(tile) > 0)) {
      const int x_rows = x_rows_in(tile);
      float2 total = {};
      if (x_rows > 0) {
        const float2* column = acc.column(tile, threadIdx.x % kTileRows, pair());
        if (plan_.splits > 1) total = *in_other_block(column);
        total = add(acc.total<kMaxWarps>(column), total);
      }
      const float other = __shfl_xor_sync(cuda::kAllLanes, is_odd() ? total.x : total.y, 1);
      const float2 rows = is_odd() ? float2{other, total.y} : float2{total.x, other};
      if (x_rows > is_odd()) {
        const Epilogue<T> own = epilogue(tile);
        own.store(0, own.values(rows, own.load_scale(is_odd() ? scales.y : scales.x), bias_));
      }
      tile += plan_.tiles_at_once * plan_.splits;
      if (p_.bias != nullptr) load_bias(tile);
    }
    if (plan_.splits > 1)
      ptx::barrier_cluster_sync_relaxed();  // The other block may still read these accumulators.
  }

 private:
  static constexpr unsigned kTileRows = GemvPlan::kTileRows;

  __device__ int pair() const { return threadIdx.x / kTileRows & ((1 << plan_.x_pairs_log2) - 1); }
  __device__ int first_tile(int split) const {
    const int turn = threadIdx.x / kTileRows >> plan_.x_pairs_log2;
    return turn < plan_.tiles_at_once ? turn * plan_.splits + split : job_.tiles;
  }
  __device__ static int is_odd() { return threadIdx.x % 2; }
  // The even one of the rows of this thread and its neighbour.
  __device__ int row_in(int tile) const {
    return job_.first_row + tile * kTileRows + (threadIdx.x % kTileRows & ~1u);
  }
  // From this thread's pair on, or none if neither thread has a result in the tile.
  __device__ int x_rows_in(int tile) const {
    return tile < job_.tiles && row_in(tile) < int(p_.weight.rows) ? job_.x_rows - 2 * pair() : 0;
  }

  __device__ __forceinline__ Epilogue<T> epilogue(int tile) const {
    return {p_, job_.first_x_row + 2 * pair() + is_odd(), row_in(tile)};
  }
  __device__ __forceinline__ void load_bias(int tile) {
    if (x_rows_in(tile) > is_odd()) bias_ = epilogue(tile).load_bias(0);
  }

  // Adds up the other block's tiles for it, since its own reads of them would be slow.
  __device__ __forceinline__ void share(WarpAccumulators acc) const {
#pragma unroll 1
    for (int tile = first_tile(job_.split ^ 1); x_rows_in(tile) > 0;
         tile += 2 * plan_.tiles_at_once) {
      float2* column = acc.column(tile, threadIdx.x % kTileRows, pair());
      *column = acc.total<kMaxWarps>(column);
    }
    ptx::barrier_cluster_sync();
  }

  template <class Field>
  __device__ const Field* in_other_block(const Field* shared) const {
    return ptx::mapa(job_.split ^ 1, shared);
  }

  const GemmParams& p_;
  const GemvPlan& plan_;
  const GemvJob& job_;
  typename Epilogue<T>::Pair bias_ = {};
};

}  // namespace opkiln::kernels::gguf
