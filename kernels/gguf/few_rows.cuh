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
#include "kernels/gguf/span_product.cuh"
#include "kernels/gguf/step_feed.cuh"

namespace opkiln::kernels::gguf {

// A lane's four results for each tile, octet of x rows and warp. Only lanes whose rows of x exist
// have a place, which leaves more room for the ring.
class WarpSums {
 public:
  using Four = cuda::Pack<float>;

  __device__ WarpSums(uint8_t* shared, const FewRowsPlan& plan)
      : mine_(reinterpret_cast<Four*>(shared) + place()),
        warps_(plan.warps()),
        places_(plan.summing_lanes) {}

  __device__ bool has(int octet) const { return octet * cuda::kWarpSize + place() < places_; }
  __device__ Four& at(int tile, int warp, int octet) const {
    return mine_[(tile * warps_ + warp) * places_ + octet * cuda::kWarpSize];
  }

 private:
  // Eight places for each pair of x rows, rotated to avoid bank conflicts.
  __device__ static int place() {
    return threadIdx.x % 4 * 8 + (threadIdx.x / 4 + threadIdx.x * 2) % 8;
  }

  Four* mine_;
  int warps_;
  int places_;
};

template <class Format, class T, int kOctets>
__device__ __forceinline__ void multiply_steps(const Product& p, const FewRowsPlan& plan,
                                               const Assignment& mine, StepRing ring,
                                               WarpSums sums) {
  using Spans = SpanProduct<Format, T, kOctets>;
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
        const unsigned row = 8 * octet + quad - first;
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
        float results[kOctets][4];
        spans.multiply(upper, upper.skip(8 * plan.pitch), results);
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
      ring.release();
    }
  }
}

// Each warp adds up and stores whole tiles.
template <class T, int kOctets>
__device__ __forceinline__ void store_tiles(const Product& p, int warps, const Assignment& mine,
                                            WarpSums sums) {
  const int lane = threadIdx.x % cuda::kWarpSize;
#pragma unroll 1
  for (int job = threadIdx.x / cuda::kWarpSize; job < mine.tiles * kOctets; job += warps) {
    const int tile = job / kOctets;
    const int x_row = job % kOctets * 8 + lane % 4 * 2;
    const unsigned lanes = __ballot_sync(cuda::kAllLanes, x_row < mine.x_rows);
    if (x_row >= mine.x_rows) continue;
    WarpSums::Four total = {};
#pragma unroll 8
    for (int warp = 0; warp < warps; ++warp) {
      const WarpSums::Four part = sums.at(tile, warp, job % kOctets);
#pragma unroll
      for (int i = 0; i < 4; ++i) total.values[i] += part.values[i];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t row = mine.first_row + tile * FewRowsPlan::kTileRows + lane / 4 + i / 2 * 8;
      const float next = p.is_gated ? __shfl_xor_sync(lanes, total.values[i], 4) : 0;
      if (row >= p.weight.rows || x_row + i % 2 >= mine.x_rows) continue;
      T* out = static_cast<T*>(p.out) + (mine.first_x_row + x_row + i % 2) * p.out_stride;
      if (p.is_gated) {
        if (row % 2 == 0) out[row / 2] = gated<T>(total.values[i], next);
        continue;
      }
      if (p.bias != nullptr) total.values[i] += float(static_cast<const T*>(p.bias)[row]);
      out[row] = T(total.values[i]);
    }
  }
}

template <class Format, class T, int kOctets>
__global__ void __launch_bounds__(FewRowsPlan::most_warps(sizeof(T), kOctets) * cuda::kWarpSize +
                                      FewRowsPlan::kPieceCopiers,
                                  1)
    multiply_few_rows(const Product p, const __grid_constant__ FewRowsPlan plan) {
  extern __shared__ __align__(16) uint8_t shared[];
  const StepRing ring(shared, plan);
  ring.init();
  __syncthreads();

  // The passes of one block are neighbours, so all but the first find the weight in L2.
  const int block = blockIdx.x / plan.passes;
  const int first_x_row = blockIdx.x % plan.passes * 8 * kOctets;
  const Assignment mine{
      (int64_t{block} * plan.tiles + lesser(block, plan.longer_blocks)) * FewRowsPlan::kTileRows,
      plan.tiles + (block < plan.longer_blocks), first_x_row,
      lesser<int>(8 * kOctets, p.rows - first_x_row)};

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
  multiply_steps<Format, T, kOctets>(p, plan, mine, ring, sums);
  ptx::sync_threads(plan.warps() * cuda::kWarpSize);
  store_tiles<T, kOctets>(p, plan.warps(), mine, sums);
}

template <class Format, class T>
void launch_few_rows(const Product& product, const FewRowsPlan& plan, const Gpu& gpu,
                     Stream stream) {
  constexpr int kMostOctets = sizeof(T) == 2 ? 2 : 1;
  cuda::launch(plan.octets == 1 ? multiply_few_rows<Format, T, 1>
                                : multiply_few_rows<Format, T, kMostOctets>,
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
