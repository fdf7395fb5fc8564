// The GEMM's main loop: 16-bit x times a packed weight, in tiles of 128 weight rows by 32 or more
// rows of x. It is persistent and warp-specialized, and dequantizes in registers.
//
//   warps 0-7    consumers: each dequantizes 16 weight rows as the A operand, and multiplies
//   warps 8-10   producers of the packed rows (cp.async)
//   warp 11      producer of x, the B operand (cp.async or TMA)
//
// An `Mma` supplies what differs between mma.sync and wgmma: how x arrives, and the instruction.
// Its `add` takes a batch of k16s.
// K is a multiple of 8, and the rows of x start at multiples of 16 bytes.
#pragma once

#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/gguf/cuda/gemm/a_operand.cuh"
#include "kernels/gguf/cuda/gemm/producer.cuh"
#include "kernels/gguf/cuda/gemm/split_k.cuh"

namespace opkiln::kernels::gguf {

template <class Format, class T, class Mma, class Memory>
__device__ __forceinline__ void consume(const GemmParams& p, const GemmPlan& plan, Memory& memory) {
  constexpr int kXStageK16 = Mma::kXStageTiles * kK16PerSmemTile;
  static_assert(Mma::kXRows * kSumPitch * sizeof(float) <= offsetof(Memory, codebook));
  copy_codebook<Format>(memory.codebook, kConsumerWarps * cuda::kWarpSize);
  await_inputs(p);
  const int my_row = threadIdx.x / 4 * 2;
  typename decltype(memory.stage_pipeline)::State stage;
  typename decltype(memory.x_pipeline)::State x_stage;
  for_each_job(p, plan, [&](const GemmJob& job) {
    if (p.bias_stride != 0 && (plan.splits == 1 || plan.is_clustered)) prefetch_bias<T>(p, job);
    Mma mma;
    // Only the low bits of these addresses count.
    const int skipped = job.first_column / Format::kValues * Format::kBytes;
    const uint8_t* source = weight_row(p, job.expert, job.first_row + my_row) + skipped;
    const int64_t to_odd_row = p.groups.has_two_tensors ? p.groups.up_offset : p.weight.row_stride;
    auto previous = x_stage;
    for (int column = job.first_column; column < job.end_column; column += kTileK) {
#pragma unroll
      for (int part = 0; part < kTileK; part += Memory::kStageColumns) {
        const uint8_t* upper =
            memory.row(stage.stage, my_row) + shift_of<kAlignment<Format>>(source);
        const uint8_t* lower =
            memory.row(stage.stage, my_row + 1) + shift_of<kAlignment<Format>>(source + to_odd_row);
        source += Memory::kRowBytes;
        memory.stage_pipeline.consumer_wait(stage);
        AOperand<Format, T, Memory::kStageColumns> shares[2] = {
            AOperand<Format, T, Memory::kStageColumns>(upper, memory.codebook),
            AOperand<Format, T, Memory::kStageColumns>(lower, memory.codebook)};
        memory.stage_pipeline.consumer_release(stage);
        stage.advance();
#pragma unroll
        for (int k16 = 0; k16 < Memory::kStageColumns / kK16; k16 += Mma::kBatch) {
          const int in_k_tile = part / kK16 + k16;
          const int in_x_stage = in_k_tile % kXStageK16;
          if (in_x_stage == 0) memory.x_pipeline.consumer_wait(x_stage);
          mma.add(memory.x_stages[x_stage.stage], in_x_stage, [&](uint32_t(&a)[4], int i) {
            const uint2 first = shares[0].pairs(k16 + i);
            const uint2 second = shares[1].pairs(k16 + i);
            a[0] = first.x, a[1] = second.x, a[2] = first.y, a[3] = second.y;
          });
          if (in_x_stage == (Mma::kBatchesInFlight - 1) * Mma::kBatch &&
              (in_k_tile >= kXStageK16 || column > job.first_column))
            memory.x_pipeline.consumer_release(previous);
          if (in_x_stage + Mma::kBatch < kXStageK16) continue;
          previous = x_stage;
          x_stage.advance();
        }
      }
    }
    mma.finish();
    memory.x_pipeline.consumer_release(previous);
    if (plan.is_clustered)
      return reduce_in_cluster<T>(p, plan, job, mma, reinterpret_cast<float*>(&memory),
                                  kConsumerWarps);
    store_results<T>(p, plan, job, job.first_row + my_row, mma);
  });
}

template <class Format, class T, class Mma>
__global__ void __launch_bounds__(kGemmThreads, 1)
    gemm(const GemmParams p, const GemmPlan plan,
         const __grid_constant__ typename Mma::Source source) {
  extern __shared__ __align__(cuda::kSmemTileAlignment) uint8_t tile_bytes[];
  auto& memory = *reinterpret_cast<GemmStorage<Format, Mma>*>(tile_bytes);
  memory.stage_pipeline.init_by_block(kWeightProducers, kConsumerWarps * cuda::kWarpSize);
  memory.x_pipeline.init_by_block(Mma::kProducers, kConsumerWarps * cuda::kWarpSize);
  __syncthreads();
  if (p.groups.list != nullptr) await_inputs(p);
  cuda::pdl_trigger();

  const int producer = static_cast<int>(threadIdx.x) - kConsumerWarps * cuda::kWarpSize;
  if (ptx::uniform_warp_index() >= kConsumerWarps) {
    Mma::become_producer();
    if (ptx::uniform_warp_index() < kConsumerWarps + kWeightProducers / cuda::kWarpSize) {
      produce_weights<Format>(p, plan, memory, producer);
    } else if (Mma::copies_x()) {
      produce_x<Mma>(p, plan, source, memory);
    }
  } else {
    Mma::become_consumer();
    consume<Format, T, Mma>(p, plan, memory);
    // What waits for this launch must wait for its siblings too.
    if (p.groups.follows_sibling && blockIdx.x == 0) cuda::pdl_wait();
  }
}

template <class Format, class T, class Mma>
void launch_gemm(const GemmParams& params, const GemmPlan& plan, const Gpu& gpu, Stream stream) {
  cuda::launch(gemm<Format, T, Mma>,
               {.action = "gguf_linear",
                .stream = stream,
                .blocks = plan.blocks,
                .threads = kGemmThreads,
                .shared_bytes = sizeof(GemmStorage<Format, Mma>),
                .cluster_size = plan.is_clustered ? int{plan.splits} : 0,
                .pdl = gpu.pdl},
               params, plan, Mma::source_of(params));
}

}  // namespace opkiln::kernels::gguf
