// The main loop of the grouped GEMV, around the warp products of gemv/.
//
// The dense GEMV gives a block one job and adds up at its end. Here rows are short and a block may
// meet several experts, so the weights stream through experts/pipeline.cuh without a pause, and
// results leave step by step. The warps of a group divide K. Where each has one K tile, that of x
// stays in its registers. A last K tile that has moved back has zeros of x in what it repeats.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/gguf/cuda/epilogue.cuh"
#include "kernels/gguf/cuda/experts/launchers.h"
#include "kernels/gguf/cuda/experts/pipeline.cuh"
#include "kernels/gguf/cuda/gemv/mma.cuh"
#include "kernels/gguf/cuda/gemv/two_row_mma.cuh"
#include "kernels/gguf/cuda/with_format.cuh"

namespace opkiln::kernels::gguf {

// By the whole block, before a block barrier.
__device__ __forceinline__ void set_up_block(const ExpertParams& p, const GroupedGemvPlan& plan,
                                             uint8_t* shared) {
  ExpertStages(plan, shared).init();
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    if (plan.layouts[i].codebook_offset == 0) continue;
    with_format(i == 0 ? p.routed.type : p.shared.type, [&]<class Format>() {
      copy_codebook<Format, HasSigns<Format>>(shared + plan.layouts[i].codebook_offset, blockDim.x);
    });
  }
}

// Some row steps of one expert.
struct ExpertJob {
  int expert;
  int first_step;
  int end_step;
};

template <class T, class Mma, class Kernel>
__device__ __forceinline__ void load_x(Mma& mma, const Kernel& kernel, int k_tile, int columns) {
  const int column = min(k_tile * kTileK, columns - kTileK);
  const int repeated = k_tile * kTileK - column;
#pragma unroll
  for (int n8 = 0; n8 < Mma::kN8Tiles; ++n8) {
    if (const T* row = kernel.x_row(Mma::x_row(n8)); row != nullptr)
      mma.load(n8, reinterpret_cast<const uint8_t*>(row + column));
  }
  if (repeated > 0) {
#pragma unroll
    for (int i = 0; i < Mma::kN8Tiles * kTileK / kK16; ++i) {
      if (i % 16 / 2 * 32 < repeated) mma.x(i / 16)[i % 16] = {};
    }
  }
  mma.prepare();
}

// `Kernel` supplies:
//
//   x_row(row)                                a row of x, or null
//   add(mma, upper, lower, is_first)          a product, which may be the first of its row step
//   end_rows()                                after the warp's last product of a row step
template <class Format, class T, class Mma, class Kernel>
__device__ __forceinline__ void multiply_steps(ExpertSource source, int warp,
                                               ExpertStages& pipeline, ExpertJob job,
                                               const uint8_t* shared, Kernel& kernel) {
  const GroupedGemvPlan& plan = source.plan;
  const StageLayout layout = source.layout();
  const int warp_group = warp / plan.splits;
  const int split = warp - warp_group * plan.splits;
  const unsigned quad = threadIdx.x % cuda::kWarpSize / 4;
  // Where each row is a run of its own, each warp group has 16.
  const int first_run = layout.run_rows > 1 ? 0 : warp_group;
  const int own =
      (16 * first_run + quad) * layout.pitch + (warp_group - first_run) * layout.row_bytes;
  const auto address_of = [&](bool is_lower) -> unsigned {
    return reinterpret_cast<uintptr_t>(
        source.row(job.expert, plan.row_of(0, quad, is_lower) + first_run, is_lower));
  };
  const unsigned upper_address = address_of(false);
  const unsigned lower_address = address_of(true);
  const unsigned stride = source.weight().row_stride;
  Mma mma;
  int loaded = -1;
  int offset = 0;
  int skipped = 0;
#pragma unroll 1
  for (int step = job.first_step, phase = 0; step < job.end_step;) {
    const int end = min(phase + plan.phase_k_tiles, plan.k_tiles);
    // Even with no K tile in this phase, a warp must not get a whole round ahead.
    if (phase + split >= end) pipeline.consumer_wait();
#pragma unroll 1
    for (int k_tile = phase + split; k_tile < end; k_tile += plan.splits) {
      if (k_tile != loaded) {
        load_x<T>(mma, kernel, loaded = k_tile, source.p.columns);
        skipped = source.bytes_before(phase);
        offset = own + source.bytes_before(k_tile) - skipped;
      }
      const uint8_t* start = pipeline.consumer_wait() + offset;
      const unsigned moved = plan.row_of(step, 0, false) * stride + skipped;
      const auto row = [&](const uint8_t* run, unsigned address) {
        return typename Mma::Row{run + (kAlignment<Format> == 16 ? 0 : (address + moved) % 16),
                                 threadIdx.x % 4, shared + layout.codebook_offset};
      };
      kernel.add(mma, row(start, upper_address), row(start + 8 * layout.pitch, lower_address),
                 k_tile == split);
    }
    pipeline.consumer_release();
    if (end == plan.k_tiles) kernel.end_rows();
    pipeline.advance();
    phase = end == plan.k_tiles ? 0 : end;
    step += phase == 0;
  }
}

}  // namespace opkiln::kernels::gguf
