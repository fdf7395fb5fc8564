// The GEMM of the backward pass, dense or grouped: rows of a gradient times a packed weight.
//
// K runs down the weight's rows here, across the direction of its blocks, so the forward GEMM's way
// through registers does not serve. A block has one tile of the gradient's rows, one K tile of the
// weight's columns and one split of its rows. In each step its producers dequantize 64 rows into
// shared-memory tiles of cuda/swizzle.cuh, which the tensor cores read transposed as the B operand.
//
// An `Mma` supplies what differs between mma.sync and wgmma.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pipeline.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/swizzle.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/gguf/cuda/transposed/launchers.h"

namespace opkiln::kernels::gguf {

inline constexpr int kStepRows = TransposedPlan::kStepRows;
// The producers are so many, and so are the consumers. On mma.sync they are the same threads.
inline constexpr int kTransposedThreads = 4 * kStepRows;
inline constexpr int kWeightTileBytes = kStepRows * cuda::kSmemTileRowBytes;
inline constexpr int kWeightBufferBytes = kTileK / cuda::kSmemTileColumns * kWeightTileBytes;

// | weight: kBuffers x 4 tiles | gradient: kStages tiles | pipeline | packed: kStages | codebook |
template <class Mma>
struct TransposedMemory {
  using Pipeline = cuda::Pipeline<Mma::kBuffers>;
  static constexpr int kGradientBytes = Mma::kXRows * cuda::kSmemTileRowBytes;
  static constexpr int kGradientsAt = Mma::kBuffers * kWeightBufferBytes;
  static constexpr int kPipelineAt = kGradientsAt + Mma::kStages * kGradientBytes;
  static constexpr int kPackedAt = kPipelineAt + sizeof(Pipeline);

  uint8_t* start;
  int pitch;

  OPKILN_HOST_DEVICE static int codebook_at(int pitch) {
    return kPackedAt + Mma::kStages * kStepRows * pitch;
  }

  __device__ uint8_t* weight(unsigned step) const {
    return start + step % Mma::kBuffers * kWeightBufferBytes;
  }
  __device__ uint8_t* gradient(unsigned step) const {
    return start + kGradientsAt + step % Mma::kStages * kGradientBytes;
  }
  __device__ Pipeline& pipeline() const {
    return *reinterpret_cast<Pipeline*>(start + kPipelineAt);
  }
  __device__ uint8_t* packed(unsigned step, int row) const {
    return start + kPackedAt + (step % Mma::kStages * kStepRows + row) * pitch;
  }
  __device__ uint8_t* codebook() const { return start + codebook_at(pitch); }
};

struct TransposedJob {
  int k_tile;
  int split;
  int first_row;  // of the weight
  int rows;
  moe::Group group;  // It has no rows if the block is past the last group.

  __device__ __forceinline__ TransposedJob(const TransposedParams& p, const TransposedPlan& plan,
                                           int x_rows)
      : k_tile(blockIdx.x % plan.column_tiles),
        split(blockIdx.x / plan.column_tiles / plan.x_tiles),
        first_row(split * plan.steps_per_split * kStepRows),
        rows(min<int>(p.weight.rows - first_row, plan.steps_per_split * kStepRows)),
        group{} {
    const int x_tile = blockIdx.x / plan.column_tiles % plan.x_tiles;
    if (p.groups.lists == nullptr) {
      group = {.first = x_tile * x_rows, .rows = min(x_rows, p.rows - x_tile * x_rows)};
    } else if (x_tile < p.groups.counts[0]) {
      group = p.groups.lists[x_tile];
    }
  }

  __device__ int steps() const { return ceil_div(rows, kStepRows); }

  // Of the gradient and the result.
  __device__ int x_row_of(const TransposedParams& p, int row) const {
    const int place = group.first + min(row, group.rows - 1);
    return p.groups.lists == nullptr ? place : p.groups.pairs[place];
  }
};

// The A operand of 16 rows of a gradient's tile, from `first_row`.
__device__ __forceinline__ void load_gradient(uint32_t (&a)[4], const uint8_t* tile, int first_row,
                                              int k16) {
  const int lane = threadIdx.x % cuda::kWarpSize;
  ptx::ldmatrix_x4(
      a, ptx::shared_address(tile) + cuda::swizzled(first_row + lane % 16, 2 * k16 + lane / 16));
}

template <class Mma, class Kernel>
void launch_transposed(Kernel* kernel, const TransposedParams& p, const TransposedPlan& plan,
                       const Gpu& gpu, Stream stream) {
  cuda::launch(kernel,
               {.action = "the backward pass of a packed weight",
                .stream = stream,
                .blocks = int64_t{plan.column_tiles} * plan.x_tiles * plan.splits,
                .threads = Mma::kThreads,
                .shared_bytes = TransposedMemory<Mma>::codebook_at(plan.pitch) +
                                layout_of(p.weight.type).codebook_bytes,
                .pdl = gpu.pdl},
               p, plan);
}

}  // namespace opkiln::kernels::gguf
