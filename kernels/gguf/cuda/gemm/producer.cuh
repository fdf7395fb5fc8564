// The GEMM's shared memory, and the warps that fill it. There are two pipelines:
//
//   stages      128 packed weight rows, a K tile of each. A consumer lane reads two neighbouring
//               rows, and this order keeps those reads free of bank conflicts:
//
//                 place   0   1   2  ...  63 | 64  65  ... 127
//                 row     0   2   4  ... 126 |  1   3  ... 127
//
//   x_stages    one or more shared-memory tiles of x, in the layout of cuda/swizzle.cuh
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pipeline.cuh"
#include "kernels/cuda/ptx/opaque.cuh"
#include "kernels/cuda/swizzle.cuh"
#include "kernels/gguf/cuda/row_copy.cuh"
#include "kernels/gguf/cuda/scheduler.cuh"
#include "kernels/gguf/formats/codebook.h"

namespace opkiln::kernels::gguf {

inline constexpr int kConsumerWarps = GemmPlan::kWeightRows / 16;
inline constexpr int kWeightProducers = 3 * cuda::kWarpSize;
inline constexpr int kGemmThreads = (kConsumerWarps + 1) * cuda::kWarpSize + kWeightProducers;
inline constexpr int kK16PerSmemTile = cuda::kSmemTileColumns / kK16;

template <class Format, class Mma>
struct GemmStorage {
  // A stage holds a K tile of each row, or part of one where that would be too much.
  static constexpr int kStageColumns = Format::kBytes >= 2 * Format::kValues
                                           ? cuda::kSmemTileColumns
                                       : Format::kBytes >= Format::kValues ? kTileK / 2
                                                                           : kTileK;
  static constexpr int kRowBytes = kStageColumns / Format::kValues * Format::kBytes;
  static constexpr int kPitch = pitch_for(kRowBytes, kAlignment<Format>);
  static constexpr int kStageBytes = GemmPlan::kWeightRows * kPitch;
  static constexpr int kXStageBytes = Mma::kXStageTiles * Mma::kXRows * cuda::kSmemTileRowBytes;
  static constexpr int kRoom = Mma::kSharedBytes - kCodebookBytes<Format> - 512;  // and barriers
  static constexpr int kStages =
      max(kRoom >= 2 * (kStageBytes + kXStageBytes) ? 2 : 1,
          min(4, (kRoom - Mma::kMinXStages * kXStageBytes) / kStageBytes));
  static constexpr int kXStages = min(12, (kRoom - kStages * kStageBytes) / kXStageBytes);
  static_assert(kXStages >= 2);

  uint8_t x_stages[kXStages][kXStageBytes];
  uint8_t stages[kStages][kStageBytes];
  uint8_t codebook[max(kCodebookBytes<Format>, 16)];
  cuda::Pipeline<kXStages> x_pipeline;
  cuda::Pipeline<kStages> stage_pipeline;

  __device__ uint8_t* row(int stage, int index) {
    return stages[stage] + (index / 2 + index % 2 * (GemmPlan::kWeightRows / 2)) * kPitch;
  }
};

template <class Format, class Memory>
__device__ __forceinline__ void produce_weights(const GemmParams& p, const GemmPlan& plan,
                                                Memory& memory, int thread) {
  constexpr int kPieces = ceil_div(Memory::kRowBytes + 16 - kAlignment<Format>, 16);
  constexpr int kRowsAtOnce = kWeightProducers / kPieces / 2 * 2;
  const Weight& weight = p.weight;
  const int row_bytes = weight.columns / Format::kValues * Format::kBytes;
  const auto bytes_before = [](int column) { return column / Format::kValues * Format::kBytes; };

  const GemmJob opening(p, plan, blockIdx.x);
  const int64_t known_rows = p.groups.list == nullptr ? weight.rows : 0;
  for (int64_t row = opening.first_row + thread;
       row < min(opening.first_row + GemmPlan::kWeightRows, known_rows); row += kWeightProducers) {
    const int skipped = bytes_before(opening.first_column);
    const uint8_t* first = weight.data + row * weight.row_stride + skipped;
    ptx::prefetch_l2(first);
    ptx::prefetch_l2(first + min(row_bytes - skipped, Memory::kRowBytes) - 1);
  }
  if (!p.has_constant_weight) await_inputs(p);

  const int my_row = thread / kPieces;
  const int at = thread % kPieces * 16;
  const uint64_t policy = ptx::createpolicy(/*is_last_use=*/plan.x_tiles == 1);
  const int64_t step = (kRowsAtOnce >> p.groups.has_two_tensors) * weight.row_stride;
  typename decltype(memory.stage_pipeline)::State state;
  for_each_job(p, plan, [&](const GemmJob& job) {
    const int rows = my_row < kRowsAtOnce
                         ? min<int64_t>(GemmPlan::kWeightRows, weight.rows - job.first_row) - my_row
                         : 0;
    const uint8_t* start = weight_row(p, job.expert, job.first_row + my_row);
    for (int column = job.first_column; column < job.end_column; column += Memory::kStageColumns) {
      const uint8_t* first = start + bytes_before(column);
      const int bytes = row_bytes - bytes_before(column);
      uint8_t* into =
          ptx::non_uniform(memory.row(state.stage, 0)) + (memory.row(0, my_row) - memory.row(0, 0));
      memory.stage_pipeline.producer_acquire(state);
      if (bytes >= 16 * kPieces) {
        const uint8_t* piece = first + at;
#pragma unroll
        for (int row = 0; row < GemmPlan::kWeightRows; row += kRowsAtOnce) {
          if (row < rows)
            ptx::cp_async_cache_hint(into + at + row / 2 * Memory::kPitch,
                                     piece - shift_of<kAlignment<Format>>(piece), policy);
          piece += step;
          ptx::make_opaque(piece);  // or each address costs a 64-bit product
        }
      } else {
        const int64_t last_row = weight.rows - 1 - (~my_row & p.groups.has_two_tensors);
        const uint8_t* end = weight_row(p, p.groups.experts - 1, last_row) + row_bytes;
#pragma unroll 4
        for (int row = 0; row < rows; row += kRowsAtOnce, first += step)
          copy_piece<kAlignment<Format>>(into + row / 2 * Memory::kPitch, at, first, bytes, end);
      }
      memory.stage_pipeline.full[state.stage].cp_async_arrive();
      state.advance();
    }
  });
  ptx::cp_async_commit_group();
  ptx::cp_async_wait_group<0>();
}

template <class Mma, class Memory>
__device__ __forceinline__ void produce_x(const GemmParams& p, const GemmPlan& plan,
                                          const typename Mma::Source& source, Memory& memory) {
  Mma::prefetch(source);
  await_inputs(p);
  typename decltype(memory.x_pipeline)::State state;
  for_each_job(p, plan, [&](const GemmJob& job) {
    for (int column = job.first_column; column < job.end_column;
         column += Mma::kXStageTiles * cuda::kSmemTileColumns) {
      memory.x_pipeline.producer_acquire(state);
      Mma::copy_x(p, source, memory.x_stages[state.stage], job, column,
                  memory.x_pipeline.full[state.stage]);
      state.advance();
    }
  });
  ptx::cp_async_commit_group();
  ptx::cp_async_wait_group<0>();
}

}  // namespace opkiln::kernels::gguf
