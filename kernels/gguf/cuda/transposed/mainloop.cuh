// The GEMM of the backward pass, dense or grouped: rows of a gradient times a packed weight.
//
// K runs down the weight's rows here, across the direction of its blocks, so the forward GEMM's way
// through registers does not serve. A block has one tile of the gradient's rows, one K tile of the
// weight's columns and one split of its rows. In each step its warps dequantize 64 rows, eight
// each, into shared-memory tiles of cuda/swizzle.cuh, which the tensor cores read transposed as the
// B operand:
//
//   | weight: kBuffers x 4 tiles | gradient: kStages tiles | packed rows: kStages | codebook |
//
// An `Mma` supplies what differs between mma.sync and wgmma.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/mbarrier.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/swizzle.cuh"
#include "kernels/gguf/cuda/gemm/a_operand.cuh"
#include "kernels/gguf/cuda/row_copy.cuh"
#include "kernels/gguf/cuda/transposed/launchers.h"
#include "kernels/gguf/cuda/with_format.cuh"

namespace opkiln::kernels::gguf {

inline constexpr int kStepRows = TransposedPlan::kStepRows;
inline constexpr int kTransposedThreads = 4 * kStepRows;
inline constexpr int kWeightTileBytes = kStepRows * cuda::kSmemTileRowBytes;
inline constexpr int kWeightBufferBytes = kTileK / cuda::kSmemTileColumns * kWeightTileBytes;

// A quad's row of the weight buffer, from its K tile at `packed`.
template <class Format, class T>
__device__ __forceinline__ void dequantize_row(const uint8_t* packed, const uint8_t* codebook,
                                               uint8_t* buffer) {
  constexpr int kColumns = kIsQuantized<Format> ? kTileK : cuda::kSmemTileColumns;
  const int row = threadIdx.x / 4;
#pragma unroll 1
  for (int first = 0; first < kTileK; first += kColumns) {
    AOperand<Format, T, kColumns> share(packed + first * Format::kBytes, codebook);
    uint8_t* into =
        buffer + first / cuda::kSmemTileColumns * kWeightTileBytes + threadIdx.x % 4 * 4;
#pragma unroll
    for (int k16 = 0; k16 < kColumns / kK16; ++k16) {
      const uint2 pairs = share.pairs(k16);
      uint8_t* tile = into + k16 / 4 * kWeightTileBytes;
      *reinterpret_cast<uint32_t*>(tile + cuda::swizzled(row, k16 % 4 * 2)) = pairs.x;
      *reinterpret_cast<uint32_t*>(tile + cuda::swizzled(row, k16 % 4 * 2 + 1)) = pairs.y;
    }
  }
}

// The words that this thread wrote.
template <class T>
__device__ __forceinline__ void scale_row(uint8_t* buffer, float scale) {
#pragma unroll 4
  for (int piece = 0; piece < kTileK / 8; ++piece) {
    auto& pair = *reinterpret_cast<cuda::Half2<T>*>(buffer + piece / 8 * kWeightTileBytes +
                                                    cuda::swizzled(threadIdx.x / 4, piece) +
                                                    threadIdx.x % 4 * 4);
    pair = {T(float(pair.x) * scale), T(float(pair.y) * scale)};
  }
}

// The A operand of 16 rows of a gradient's tile, from `first_row`.
__device__ __forceinline__ void load_gradient(uint32_t (&a)[4], const uint8_t* tile, int first_row,
                                              int k16) {
  const int lane = threadIdx.x % cuda::kWarpSize;
  ptx::ldmatrix_x4(
      a, ptx::shared_address(tile) + cuda::swizzled(first_row + lane % 16, 2 * k16 + lane / 16));
}

template <class T, class Mma>
__global__ void __launch_bounds__(kTransposedThreads, 1)
    transposed_gemm(const __grid_constant__ TransposedParams p, const TransposedPlan plan) {
  constexpr int kGradientBytes = Mma::kXRows * cuda::kSmemTileRowBytes;
  constexpr int kOwnRows =
      Mma::kXRows * 8 / kTransposedThreads;  // of which a thread copies a piece
  extern __shared__ __align__(cuda::kSmemTileAlignment) uint8_t buffers[];
  uint8_t* const gradients = buffers + Mma::kBuffers * kWeightBufferBytes;
  uint8_t* const stages = gradients + Mma::kStages * kGradientBytes;
  uint8_t* const codebook = stages + Mma::kStages * kStepRows * plan.pitch;
  with_format(p.weight.type,
              [&]<class Format>() { copy_codebook<Format>(codebook, kTransposedThreads); });
  cuda::pdl_wait();
  cuda::pdl_trigger();
  const int k_tile = blockIdx.x % plan.column_tiles;
  const int x_tile = blockIdx.x / plan.column_tiles % plan.x_tiles;
  const int split = blockIdx.x / plan.column_tiles / plan.x_tiles;
  const bool is_grouped = p.groups.lists != nullptr;
  if (is_grouped && x_tile >= p.groups.counts[0]) return;
  const moe::Group group =
      is_grouped ? p.groups.lists[x_tile]
                 : moe::Group{.first = x_tile * Mma::kXRows,
                              .rows = min(Mma::kXRows, p.rows - x_tile * Mma::kXRows)};
  const auto x_row_of = [&](int row) -> int64_t {
    const int place = group.first + min(row, group.rows - 1);
    return is_grouped ? p.groups.pairs[place] : place;
  };
  const Weight& weight = p.weight;
  const int first_row = split * plan.steps_per_split * kStepRows;
  const int rows = min<int>(weight.rows - first_row, plan.steps_per_split * kStepRows);
  const T* sources[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i)
    sources[i] = static_cast<const T*>(p.grad) + x_row_of(threadIdx.x / 8 + 32 * i) * weight.rows +
                 first_row;

  const uint8_t* const end = weight.data + (p.experts - 1) * p.expert_stride +
                             (weight.rows - 1) * weight.row_stride + plan.row_bytes;
  const uint8_t* const corner = weight.data + group.expert * p.expert_stride +
                                first_row * weight.row_stride + k_tile * plan.k_tile_bytes;
  const int bytes = min(plan.k_tile_bytes, plan.row_bytes - k_tile * plan.k_tile_bytes);
  const auto row_in = [&](int step) { return step * kStepRows + int(threadIdx.x / 4); };
  const auto source_in = [&](int step) {
    return corner + min(row_in(step), rows - 1) * weight.row_stride;
  };
  const auto staged_in = [&](int step) {
    return stages + (step % Mma::kStages * kStepRows + threadIdx.x / 4) * plan.pitch;
  };
  const int steps = ceil_div(rows, kStepRows);
  const auto load = [&](int step) {
    if (step < steps) {
      const uint8_t* first = source_in(step);
      const int shift = shift_of<1>(first);
      const int wanted = row_in(step) < rows ? bytes : -shift;
      const int whole = wanted == plan.k_tile_bytes && first + wanted + 16 <= end;
#pragma unroll 1
      for (int at = threadIdx.x % 4 * 16; at < min(plan.pitch, shift + plan.k_tile_bytes);
           at += 64) {
        whole ? ptx::cp_async(staged_in(step) + at, first - shift + at, 16)
              : copy_piece<1>(staged_in(step), at, first, wanted, end);
      }
      const int column = step * kStepRows + threadIdx.x % 8 * 8;
      uint8_t* tile = gradients + step % Mma::kStages * kGradientBytes;
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const int row = threadIdx.x / 8 + 32 * i;
        ptx::cp_async_zfill(tile + cuda::swizzled(row, threadIdx.x % 8), sources[i] + column,
                            row >= group.rows || column >= rows);
      }
    }
    ptx::cp_async_commit_group();
  };

#pragma unroll 1
  for (int step = 0; step < Mma::kStages - 1; ++step) load(step);
  Mma mma;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    uint8_t* buffer = buffers + step % Mma::kBuffers * kWeightBufferBytes;
    const float scale =
        p.scale == nullptr
            ? 1
            : p.scale[group.expert * weight.rows + first_row + min(row_in(step), rows - 1)];
    ptx::cp_async_wait_group<Mma::kStages - 2>();
    __syncwarp();
    const uint8_t* source = source_in(step);
    with_format(weight.type, [&]<class Format>() {
      dequantize_row<Format, T>(
          kIsQuantized<Format> ? staged_in(step) + shift_of<1>(source) : source, codebook, buffer);
    });
    if (p.scale != nullptr) scale_row<T>(buffer, scale);
    mma.finish();
    __syncthreads();
    if (Mma::kBuffers == 1) load(step + Mma::kStages - 1);
    mma.start(gradients + step % Mma::kStages * kGradientBytes, buffer, group.rows);
    Mma::kBuffers == 1 ? __syncthreads() : load(step + Mma::kStages - 1);
  }
  mma.finish();

  if (plan.splits > 1) {
    const int stride = plan.column_tiles * kTileK;
    float* partial = static_cast<float*>(p.workspace) +
                     (split * p.rows + group.first) * int64_t{stride} + k_tile * kTileK +
                     threadIdx.x % 4 * 2;
    return mma.for_each_pair([&](int row, int piece, float first, float second) {
      if (row < group.rows)
        *reinterpret_cast<float2*>(partial + row * stride + 8 * piece) = {first, second};
    });
  }
  // The results pass through shared memory, so that a warp stores whole rows.
  __syncthreads();
  constexpr int kOutTileBytes = kGradientBytes;
  mma.for_each_pair([&](int row, int piece, float first, float second) {
    *reinterpret_cast<uint32_t*>(buffers + piece / 8 * kOutTileBytes + cuda::swizzled(row, piece) +
                                 threadIdx.x % 4 * 4) = cuda::pack_half2<T>(first, second);
  });
  const int warp = threadIdx.x / cuda::kWarpSize;
  const int piece = threadIdx.x % cuda::kWarpSize;
  const int own_x_row = x_row_of(warp + 8 * piece);
  __syncthreads();
#pragma unroll 4
  for (int row = warp; row < group.rows; row += 8) {
    const int64_t x_row = __shfl_sync(cuda::kAllLanes, own_x_row, row / 8);
    const int column = k_tile * kTileK + 8 * piece;
    if (column >= weight.columns) continue;
    *reinterpret_cast<uint4*>(static_cast<T*>(p.out) + x_row * weight.columns + column) =
        *reinterpret_cast<uint4*>(buffers + piece / 8 * kOutTileBytes + cuda::swizzled(row, piece));
  }
}

template <template <class> class MmaFor>
void launch_transposed(const TransposedParams& p, const TransposedPlan& plan, const Gpu& gpu,
                       Stream stream) {
  cuda::Floats::dispatch_16_bit(p.dtype, [&]<class T>() {
    using Mma = MmaFor<T>;
    const int stage_bytes = Mma::kXRows * cuda::kSmemTileRowBytes + kStepRows * plan.pitch;
    cuda::launch(transposed_gemm<T, Mma>,
                 {.action = "the backward pass of a packed weight",
                  .stream = stream,
                  .blocks = int64_t{plan.column_tiles} * plan.x_tiles * plan.splits,
                  .threads = kTransposedThreads,
                  .shared_bytes = Mma::kBuffers * kWeightBufferBytes + Mma::kStages * stage_bytes +
                                  layout_of(p.weight.type).codebook_bytes,
                  .pdl = gpu.pdl},
                 p, plan);
  });
}

}  // namespace opkiln::kernels::gguf
