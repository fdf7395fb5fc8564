// Multiplies a few rows of x by a quantized weight, at the speed at which the weight can be read.
//
// A block owns some tiles of 16 weight rows, over their whole depth. The warps of a team take
// neighbouring spans, and keep their part of x in registers while they go through the tiles, teams
// taking turns; then all move on to the next spans. In each such phase other threads pass first x
// and then the tiles through a ring (step_feed.cuh). Each warp keeps its own sums, which are added
// in a fixed order at the end.
//
// On Hopper a block starts as soon as the previous kernel leaves it room, and has L2 fetch its
// first tiles while that kernel ends.
#pragma once

#include "kernels/cuda/ptx/roles.cuh"
#include "kernels/gguf/gate.cuh"
#include "kernels/gguf/pair_product.cuh"
#include "kernels/gguf/span_product.cuh"
#include "kernels/gguf/step_feed.cuh"

namespace opkiln::kernels::gguf {

// A lane's four results for each tile, warp and octet of x rows. Only lanes whose rows of x exist
// have a place, which leaves more room for the ring.
class WarpSums {
 public:
  using Four = cuda::Pack<float>;

  __device__ WarpSums(uint8_t* shared, const FewRowsPlan& plan)
      : all_(reinterpret_cast<Four*>(shared)), warps_(plan.warps()), places_(plan.summing_lanes) {}

  __device__ bool has(int octet) const { return own_place(octet) < places_; }
  __device__ Four& at(int tile, int warp, int octet) const {
    return all_[(tile * warps_ + warp) * places_ + own_place(octet)];
  }

  // For PairProduct, whose lanes have one value each.
  __device__ float& single(int tile, int warp) const {
    return all_[(tile * warps_ + warp) * places_ + place(threadIdx.x / 4, 0)]
        .values[threadIdx.x % 4];
  }

  // Of one row of a tile with a pair of rows of x, over all warps.
  template <int kMostWarps>
  __device__ __forceinline__ float2 total(int tile, int row, int pair) const {
    const auto* part =
        reinterpret_cast<const float2*>(all_ + tile * warps_ * places_ + place(row % 8, pair)) +
        row / 8;
    float2 sum = {};
#pragma unroll
    for (int warp = 0; warp < kMostWarps; ++warp) {
      const float2 more = warp < warps_ ? part[2 * warp * places_] : float2{};
      sum = {sum.x + more.x, sum.y + more.y};
    }
    return sum;
  }

 private:
  // Eight places for each pair of x rows, rotated to avoid bank conflicts.
  __device__ static int place(unsigned row, unsigned pair) {
    return pair * 8 + (row + pair * 2) % 8;
  }
  __device__ static int own_place(int octet) {
    return place(threadIdx.x / 4, threadIdx.x % 4) + octet * cuda::kWarpSize;
  }

  Four* all_;
  int warps_;
  int places_;
};

template <class Format, class T, int kXRows>
__device__ __forceinline__ void multiply_steps(const Product& p, const FewRowsPlan& plan,
                                               const Assignment& mine, StepRing ring,
                                               WarpSums sums) {
  using Spans =
      std::conditional_t<kXRows == 2, PairProduct<Format, T>, SpanProduct<Format, T, kXRows>>;
  constexpr int kOctets = Spans::kOctets;
  const int warp = threadIdx.x / cuda::kWarpSize;
  const int span = warp % plan.spans;
  int steps_to_skip = warp / plan.spans;
  const int quad = threadIdx.x % cuda::kWarpSize / 4;
#pragma unroll 1
  for (int tile = 0; tile < mine.tiles; ++tile) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (sums.has(octet)) sums.at(tile, warp, octet) = {};
    }
  }

  __syncwarp();

  // Rows 8 and 16 apart have the same shift, because the stride is even.
  uint32_t source =
      reinterpret_cast<uintptr_t>(p.weight.data) + (mine.first_row + quad) * p.weight.row_stride;
  Spans spans;
  cuda::await_previous_kernel();  // which sleeps, where waiting for the ring would spin
  for (int left = p.weight.columns; left > 0;
       left -= plan.spans * kSpan, source += plan.spans * kSpanBytes<Format>) {
    const bool has_span = span * kSpan < left;
#pragma unroll 1
    for (int first = 0; first < mine.x_rows; first += plan.x_rows_per_step) {
      const uint8_t* stage = ring.await_full() + span * kSpan * sizeof(T);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const unsigned row = Spans::x_row(octet) - first;
        if (has_span && row < lesser(plan.x_rows_per_step, mine.x_rows - first))
          spans.load(octet, stage + row * plan.x_pitch);
      }
      ring.release();
    }
    spans.prepare();

    const int offset = quad * plan.pitch + span * kSpanBytes<Format> +
                       (math::gguf::kAlignment<Format> < 16 ? source % 16 : 0);
#pragma unroll 1
    for (int tile = 0; tile < mine.tiles; ++tile) {
      const typename Spans::Row upper{ring.await_full() + offset, threadIdx.x % 4};
      const bool is_my_turn = steps_to_skip == 0;
      steps_to_skip = (is_my_turn ? plan.teams : steps_to_skip) - 1;
      if (is_my_turn && has_span) {
        const typename Spans::Row lower = upper.skip(8 * plan.pitch);
        if constexpr (kXRows == 2) {
          sums.single(tile, warp) += spans.multiply(upper, lower) * Spans::kUnit;
        } else {
          float results[kOctets][4];
          spans.multiply(upper, lower, results);
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet) {
            if (!sums.has(octet)) continue;
            WarpSums::Four total = sums.at(tile, warp, octet);
#pragma unroll
            for (int i = 0; i < 4; ++i)
              total.values[i] = fmaf(results[octet][i], Spans::kUnit, total.values[i]);
            sums.at(tile, warp, octet) = total;
          }
        }
      }
      ring.release();
    }
  }
}

// The next kernel waits for this, so it is spread thinly: a thread takes one row of the weight and
// two of x.
template <class T, int kMostWarps>
__device__ __forceinline__ void store_tiles(const Product& p, int warps, const Assignment& mine,
                                            WarpSums sums) {
  constexpr unsigned kTileRows = FewRowsPlan::kTileRows;
  const int pairs_log2 = 32 - __clz((mine.x_rows - 1) / 2);
  const unsigned half_warp = 0xffffu << (threadIdx.x & kTileRows);
#pragma unroll 1
  for (int job = threadIdx.x / kTileRows; job < mine.tiles << pairs_log2; job += 2 * warps) {
    const int tile = job >> pairs_log2;
    const int pair = job - (tile << pairs_log2);
    if (2 * pair >= mine.x_rows) continue;
    const int row = static_cast<int>(mine.first_row) + tile * kTileRows + threadIdx.x % kTileRows;
    const bool exists = row < p.weight.rows;
    const float bias = p.bias != nullptr && exists ? float(static_cast<const T*>(p.bias)[row]) : 0;
    const float2 total = sums.total<kMostWarps>(tile, threadIdx.x % kTileRows, pair);

    T* out = static_cast<T*>(p.out) + (mine.first_x_row + 2 * pair) * p.out_stride;
    const bool has_second = 2 * pair + 1 < mine.x_rows;
    if (p.is_gated) {
      // The gate's lane takes the first row of x, and its neighbour the second.
      const bool is_up = row % 2 != 0;
      const float other = __shfl_xor_sync(half_warp, is_up ? total.x : total.y, 1);
      const T value = gated<T>(is_up ? other : total.x, is_up ? total.y : other);
      if (exists && (has_second || !is_up)) out[(is_up ? p.out_stride : 0) + row / 2] = value;
    } else if (exists) {
      out[row] = T(total.x + bias);
      if (has_second) out[p.out_stride + row] = T(total.y + bias);
    }
  }
}

template <class T, int kXRows>
inline constexpr int kMostWarps = FewRowsPlan::most_warps(sizeof(T), ceil_div(kXRows, 8));

template <class Format, class T, int kXRows>
__global__ void __launch_bounds__(kMostWarps<T, kXRows>* cuda::kWarpSize +
                                      FewRowsPlan::kPieceCopiers,
                                  1)
    multiply_few_rows(const Product p, const __grid_constant__ FewRowsPlan plan) {
  extern __shared__ __align__(16) uint8_t shared[];
  const StepRing ring(shared, plan);
  ring.init();
  __syncthreads();

  // The passes of one block are neighbours, so all but the first find the weight in L2.
  const int block = blockIdx.x / plan.passes;
  const int first_x_row = blockIdx.x % plan.passes * kXRows;
  const Assignment mine{
      (int64_t{block} * plan.tiles + lesser(block, plan.longer_blocks)) * FewRowsPlan::kTileRows,
      plan.tiles + (block < plan.longer_blocks), first_x_row,
      lesser<int>(kXRows, p.rows - first_x_row)};

  if (ptx::uniform_warp_index() >= plan.warps()) {
#if __CUDA_ARCH__ >= 900
    if (plan.copies_in_bulk) {
      if (ptx::is_elected()) feed_steps<Format, T, true>(p, plan, mine, ring);

      return;
    }
#endif
    return feed_steps<Format, T, false>(p, plan, mine, ring);
  }

  const WarpSums sums(ring.end(), plan);
  multiply_steps<Format, T, kXRows>(p, plan, mine, ring, sums);
  ptx::sync_threads(plan.warps() * cuda::kWarpSize);
  store_tiles<T, kMostWarps<T, kXRows>>(p, plan.warps(), mine, sums);
}

template <class Format, class T>
void launch_few_rows(const Product& product, const FewRowsPlan& plan, const Gpu& gpu,
                     Stream stream) {
  auto* kernel = multiply_few_rows<Format, T, 8>;
  if constexpr (sizeof(T) == 2) {
    if (product.rows <= 2) kernel = multiply_few_rows<Format, T, 2>;
    if (plan.octets == 2) kernel = multiply_few_rows<Format, T, 16>;
  }
  cuda::launch(kernel,
               {.action = "gguf_linear",
                .stream = stream,
                .blocks = int64_t{plan.blocks} * plan.passes,
                .threads = plan.warps() * cuda::kWarpSize +
                           (plan.copies_in_bulk ? cuda::kWarpSize : FewRowsPlan::kPieceCopiers),
                .shared_bytes = plan.shared_bytes,
                .starts_early = gpu.hopper},
               product, plan);
}

}  // namespace opkiln::kernels::gguf
