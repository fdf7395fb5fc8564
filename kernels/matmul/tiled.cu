// SGEMM on the CUDA cores, for sm_80 and later.
//
// A block makes one tile of the result over one split of K. Tiles of the operands alternate
// between two buffers in shared memory, and the next is in flight while this one is multiplied. A
// thread holds a few 4 x 4 patches of the result, spaced so that a warp's reads do not conflict.

#include <utility>

#include "kernels/cuda/launch.cuh"
#include "kernels/matmul/launchers.h"
#include "kernels/matmul/tile_loader.cuh"

namespace opkiln::kernels::matmul {
namespace {

struct Work {
  Shape shape;
  Operand a;
  Operand b;
  float* out;  // [split][batch] matrices
  int64_t out_row_stride;
  int64_t out_column_stride;
  int64_t split_k;
  const Suspects* suspects;  // if given, tiles without any are skipped
  int suspect_splits;
};

__device__ bool has_suspects(const Work& work, int64_t matrix, int64_t row, int64_t column) {
  Suspects any = 0;
  for (int split = 0; split < work.suspect_splits; ++split) {
    any |=
        work.suspects[suspects_index(work.shape, split * work.shape.batch + matrix, row, column)];
  }
  return any != 0;
}

template <int kCount, int kExtent>
__device__ __forceinline__ void read_patches(const float* line, int first,
                                             float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const cuda::Pack<float> quad = cuda::load_pack(line + first + i * kExtent / kCount);
#pragma unroll
    for (int j = 0; j < 4; ++j) values[i + j] = quad.values[j];
  }
}

// Moves a thread's accumulators, whose first patch is at `first_row` and `first_column`, to the
// result.
template <int kIndex, int kM, int kN>
__device__ __forceinline__ void flush(float (&acc)[kM][kN], const Work& work, int64_t matrix,
                                      int64_t first_row, int64_t first_column, bool adds) {
  constexpr Tile kTile = kTiles[kIndex];
  float* out = work.out + matrix * work.shape.m * work.shape.n;
#pragma unroll
  for (int i = 0; i < kM; ++i) {
    const int64_t row = first_row + i / 4 * 4 * kTile.rows / kM + i % 4;
#pragma unroll
    for (int j = 0; j < kN; j += 4) {
      const int64_t column = first_column + j * kTile.columns / kN;
      const int64_t columns = row < work.shape.m ? work.shape.n - column : 0;
      float* to = out + row * work.out_row_stride + column * work.out_column_stride;
      if (columns >= 4 && work.out_column_stride == 1 && cuda::is_pack_aligned(to)) {
        cuda::Pack<float> quad = adds ? cuda::load_pack(to) : cuda::Pack<float>{};
#pragma unroll
        for (int q = 0; q < 4; ++q) quad.values[q] += std::exchange(acc[i][j + q], 0.0f);
        cuda::store_pack(to, quad);
        continue;
      }
#pragma unroll
      for (int q = 0; q < 4; ++q, to += work.out_column_stride) {
        const float sum = std::exchange(acc[i][j + q], 0.0f);
        if (q < columns) *to = sum + (adds ? *to : 0.0f);
      }
    }
  }
}

template <int kIndex, bool kAAlongK, bool kBAlongK>
__global__ void __launch_bounds__(kTiles[kIndex].threads(), kTiles[kIndex].blocks_per_sm)
    gemm_simt(const __grid_constant__ Work work) {
  constexpr Tile kTile = kTiles[kIndex];
  constexpr int kM = kTile.thread_rows;
  constexpr int kN = kTile.thread_columns;
  // Short sums keep rounding errors from growing with K. Each run of steps is added to the
  // result in memory and, where registers allow, each step is first summed by itself.
  constexpr unsigned kRunSteps = 1024 / kTile.tile_k;
  constexpr bool kSumsSteps = kM * kN <= 32;
  using LoaderA = TileLoader<kTile.rows, kTile.tile_k, kTile.threads(), kAAlongK>;
  using LoaderB = TileLoader<kTile.columns, kTile.tile_k, kTile.threads(), kBAlongK>;
  __shared__ __align__(16) typename LoaderA::Shared a_tiles[2];
  __shared__ __align__(16) typename LoaderB::Shared b_tiles[2];

  cuda::pdl_wait();
  cuda::pdl_trigger();

  const auto tiles_m = static_cast<unsigned>(ceil_div<int64_t>(work.shape.m, kTile.rows));
  const auto tiles_n = static_cast<unsigned>(ceil_div<int64_t>(work.shape.n, kTile.columns));
  const int64_t first_column = int64_t{blockIdx.x % tiles_n} * kTile.columns;
  const int64_t first_row = int64_t{blockIdx.x / tiles_n % tiles_m} * kTile.rows;
  const unsigned matrix = blockIdx.x / tiles_n / tiles_m;
  if (work.suspects != nullptr && !has_suspects(work, matrix, first_row, first_column)) return;
  const auto batches = static_cast<unsigned>(work.shape.batch);
  const int64_t first_k = matrix / batches * work.split_k;
  LoaderA a(work.a, matrix % batches, first_row, work.shape.m - first_row, first_k);
  LoaderB b(work.b, matrix % batches, first_column, work.shape.n - first_column, first_k);

  // A warp is 4 x 8 threads.
  constexpr int kWarpsAcross = kTile.columns / kN / 8;
  const int warp = threadIdx.x / cuda::kWarpSize;
  const int own_row = (warp / kWarpsAcross * 4 + threadIdx.x % cuda::kWarpSize / 8) * 4;
  const int own_column = (warp % kWarpsAcross * 8 + threadIdx.x % 8) * 4;

  int64_t remaining = min(work.split_k, work.shape.k - first_k);
  const auto fetch = [&] {
    const auto kk = static_cast<int>(min<int64_t>(remaining, kTile.tile_k));
    a.fetch(kk);
    b.fetch(kk);
    remaining -= kk;
  };

  float acc[kM][kN] = {};
  fetch();
  for (unsigned steps = 1;; ++steps) {
    const unsigned buffer = steps % 2;
    a.store(a_tiles[buffer]);
    b.store(b_tiles[buffer]);
    __syncthreads();
    const bool is_last = remaining == 0;
    if (!is_last) fetch();

    float step[kM][kN];
#pragma unroll
    for (int kk = 0; kk < kTile.tile_k; ++kk) {
      float as[kM];
      float bs[kN];
      read_patches<kM, kTile.rows>(a_tiles[buffer][kk], own_row, as);
      read_patches<kN, kTile.columns>(b_tiles[buffer][kk], own_column, bs);
#pragma unroll
      for (int i = 0; i < kM * kN; ++i) {
        float& sum = (kSumsSteps ? step : acc)[i / kN][i % kN];
        sum = fmaf(as[i / kN], bs[i % kN], kSumsSteps && kk == 0 ? 0.0f : sum);
      }
    }
    if constexpr (kSumsSteps) {
#pragma unroll
      for (int i = 0; i < kM * kN; ++i) acc[i / kN][i % kN] += step[i / kN][i % kN];
    }
    if (is_last || steps % kRunSteps == 0) {
      flush<kIndex>(acc, work, matrix, first_row + own_row, first_column + own_column,
                    /*adds=*/steps > kRunSteps);
    }
    if (is_last) break;
  }
}

template <int kIndex>
void launch_with(const Work& work, int64_t splits, bool pdl, Stream stream) {
  constexpr Tile kTile = kTiles[kIndex];
  constexpr void (*kKernels[2][2])(Work) = {
      {gemm_simt<kIndex, false, false>, gemm_simt<kIndex, false, true>},
      {gemm_simt<kIndex, true, false>, gemm_simt<kIndex, true, true>}};
  cuda::launch(kKernels[runs_along_k(work.a, work.shape.m)][runs_along_k(work.b, work.shape.n)],
               {.action = "matmul",
                .stream = stream,
                .blocks = splits * kTile.count_in(work.shape),
                .threads = kTile.threads(),
                .pdl = pdl},
               work);
}

Work work_of(const Params& params) {
  return {params.shape,   params.a, params.b,      static_cast<float*>(params.out),
          params.shape.n, 1,        params.shape.k};
}

}  // namespace

void launch_tiled(const Params& params, const TiledPlan& plan, Stream stream) {
  const int64_t splits = plan.splits(params.shape);
  Work work = work_of(params);
  work.split_k = plan.split_k;

  if (plan.swaps) {
    std::swap(work.a, work.b);
    std::swap(work.shape.m, work.shape.n);
    std::swap(work.out_row_stride, work.out_column_stride);
  }
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    ((plan.tile == kIndex ? launch_with<kIndex>(work, splits, false, stream) : void()), ...);
  }
  (std::make_integer_sequence<int, kTiles.size()>());
}

void launch_repair(const Params& params, const Suspects* suspects, int64_t splits, Stream stream) {
  constexpr int kTile = 1;  // the largest that sums each step by itself
  static_assert(kPanelRows % kTiles[kTile].rows == 0 && kPanelRows % kTiles[kTile].columns == 0);
  Work work = work_of(params);
  work.suspects = suspects;
  work.suspect_splits = static_cast<int>(splits);
  launch_with<kTile>(work, 1, /*pdl=*/true, stream);
}

}  // namespace opkiln::kernels::matmul
