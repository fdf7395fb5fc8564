// Multiplies 16-bit x by a packed weight in tiles of 128 weight rows by 32 or more rows of x.
//
// Blocks stay resident and take jobs in turn: a tile, or one split of its K. Three warps copy
// packed rows into one pipeline, and a fourth copies shared-memory tiles of x into another. Eight
// warps each unpack 16 weight rows into registers, as the A operand, and multiply. An `Mma`
// supplies what differs between mma and wgmma: how x arrives, and the product.
//
// A lane's two weight rows are neighbours, so that it stores its results in pairs. To keep the
// reads free of bank conflicts, a stage holds the even rows first and then the odd ones.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pipeline.cuh"
#include "kernels/cuda/ptx/opaque.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/swizzle.cuh"
#include "kernels/gguf/cuda/epilogue.cuh"
#include "kernels/gguf/cuda/gemm/a_operand.cuh"
#include "kernels/gguf/cuda/row_copy.cuh"
#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {

inline constexpr int kConsumerWarps = GemmPlan::kWeightRows / 16;
inline constexpr int kWeightProducers = 3 * cuda::kWarpSize;
inline constexpr int kGemmThreads = (kConsumerWarps + 1) * cuda::kWarpSize + kWeightProducers;
inline constexpr int kK16PerSmemTile = cuda::kSmemTileColumns / kK16;

struct Job {
  int64_t first_row;
  int64_t first_x_row;
  int split;
  int first_column;
  int end_column;  // a whole number of K tiles on

  // Weight tiles change fastest: they are the smaller thing to read again.
  __device__ Job(const GemmParams& p, const GemmPlan& plan, int index)
      : first_row(int64_t{index % plan.weight_tiles} * GemmPlan::kWeightRows),
        first_x_row(int64_t{index / plan.weight_tiles / plan.splits} * plan.x_rows),
        split(index / plan.weight_tiles % plan.splits),
        first_column(split * plan.k_tiles_per_split * kTileK),
        end_column(min(first_column + plan.k_tiles_per_split * kTileK,
                       round_up<int>(p.weight.columns, kTileK))) {}
};

template <class Body>
__device__ __forceinline__ void for_each_job(const GemmParams& p, const GemmPlan& plan, Body body) {
  for (int index = blockIdx.x; index < plan.weight_tiles * plan.x_tiles * plan.splits;
       index += gridDim.x) {
    body(Job(p, plan, index));
  }
}

template <class Format, class Mma>
struct GemmStorage {
  // A stage holds a K tile of each row, or part of one where that would be too much.
  static constexpr int kStageColumns = !kIsQuantized<Format>              ? cuda::kSmemTileColumns
                                       : Format::kBytes > Format::kValues ? kTileK / 2
                                                                          : kTileK;
  static constexpr int kRowBytes = kStageColumns / Format::kValues * Format::kBytes;
  static constexpr int kPitch = pitch_for(kRowBytes, kAlignment<Format>);
  static constexpr int kStageBytes = GemmPlan::kWeightRows * kPitch;
  static constexpr int kSmemTileBytes = Mma::kXRows * cuda::kSmemTileRowBytes;
  static constexpr int kRoom = Mma::kSharedBytes - 512;  // the rest is for the barriers
  static constexpr int kStages =
      max(2, min(4, (kRoom - Mma::kMinSmemTiles * kSmemTileBytes) / kStageBytes));
  static constexpr int kSmemTiles = min(12, (kRoom - kStages * kStageBytes) / kSmemTileBytes);
  static_assert(kSmemTiles >= 2);

  uint8_t smem_tiles[kSmemTiles][kSmemTileBytes];
  uint8_t stages[kStages][kStageBytes];
  cuda::Pipeline<kSmemTiles> smem_tile_pipeline;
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

  const Job opening(p, plan, blockIdx.x);
  for (int64_t row = opening.first_row + thread;
       row < min(opening.first_row + GemmPlan::kWeightRows, weight.rows); row += kWeightProducers) {
    const int skipped = bytes_before(opening.first_column);
    const uint8_t* first = weight.data + row * weight.row_stride + skipped;
    ptx::prefetch_l2(first);
    ptx::prefetch_l2(first + min(row_bytes - skipped, Memory::kRowBytes) - 1);
  }
  cuda::pdl_wait();

  const int my_row = thread / kPieces;
  const int at = thread % kPieces * 16;
  const int64_t step = kRowsAtOnce * weight.row_stride;
  typename decltype(memory.stage_pipeline)::State state;
  for_each_job(p, plan, [&](const Job& job) {
    const int rows = my_row < kRowsAtOnce
                         ? min<int64_t>(GemmPlan::kWeightRows, weight.rows - job.first_row) - my_row
                         : 0;
    for (int column = job.first_column; column < job.end_column; column += Memory::kStageColumns) {
      const uint8_t* first =
          weight.data + (job.first_row + my_row) * weight.row_stride + bytes_before(column);
      const int bytes = row_bytes - bytes_before(column);
      uint8_t* into = memory.row(state.slot, my_row);
      memory.stage_pipeline.producer_acquire(state);
      if (bytes >= 16 * kPieces) {
        const uint8_t* piece = first + at;
#pragma unroll
        for (int row = 0; row < GemmPlan::kWeightRows; row += kRowsAtOnce) {
          if (row < rows)
            ptx::cp_async(into + at + row / 2 * Memory::kPitch,
                          piece - shift_of<kAlignment<Format>>(piece), 16);
          piece += step;
          ptx::make_opaque(piece);  // or each address costs a 64-bit product
        }
      } else {
#pragma unroll 4
        for (int row = 0; row < rows; row += kRowsAtOnce, first += step)
          copy_piece<kAlignment<Format>>(into + row / 2 * Memory::kPitch, at, first, bytes,
                                         end_of<Format>(weight));
      }
      memory.stage_pipeline.full[state.slot].cp_async_arrive();
      state.advance();
    }
  });
  ptx::cp_async_commit_group();
  ptx::cp_async_wait_group<0>();
}

template <class Mma, class Memory>
__device__ __forceinline__ void produce_x(const GemmParams& p, const GemmPlan& plan,
                                          const typename Mma::Source& source, Memory& memory) {
  cuda::pdl_wait();
  typename decltype(memory.smem_tile_pipeline)::State state;
  for_each_job(p, plan, [&](const Job& job) {
    for (int column = job.first_column; column < job.end_column; column += cuda::kSmemTileColumns) {
      memory.smem_tile_pipeline.producer_acquire(state);
      Mma::copy_smem_tile(p, source, memory.smem_tiles[state.slot], job.first_x_row, column,
                          memory.smem_tile_pipeline.full[state.slot]);
      state.advance();
    }
  });
  ptx::cp_async_commit_group();
  ptx::cp_async_wait_group<0>();
}

// A thread takes one row of x.
template <class T>
__device__ __forceinline__ void prefetch_bias(const GemmParams& p, const Job& job, int x_rows) {
  const int64_t x_row = job.first_x_row + threadIdx.x;
  if (threadIdx.x >= x_rows || x_row >= p.rows) return;
  const T* row = static_cast<const T*>(p.bias) + x_row * p.bias_stride;
  ptx::prefetch_l2(row + job.first_row);
  ptx::prefetch_l2(row + min(job.first_row + GemmPlan::kWeightRows, p.weight.rows) - 1);
}

// `row` is the first of this lane's two weight rows.
template <class T, class Mma>
__device__ __forceinline__ void store_results(const GemmParams& p, const GemmPlan& plan,
                                              const Job& job, int64_t row, const Mma& mma) {
  const int64_t first_x_row = job.first_x_row + threadIdx.x % 4 * 2;
  const int x_rows = min<int64_t>(p.rows - first_x_row, Mma::kXRows);
  const auto x_row_of = [](int i) { return i / 2 * 8 + i % 2; };
  const auto for_each_pair = [&](auto store, int begin = 0, int end = Mma::kXRows / 4) {
#pragma unroll
    for (int i = begin; i < end; ++i) {
      if (x_row_of(i) < x_rows)
        store(x_row_of(i), mma.result(i / 2 * 4 + i % 2), mma.result(i / 2 * 4 + i % 2 + 2));
    }
  };
  if (plan.splits > 1) {
    const int stride = plan.weight_tiles * GemmPlan::kWeightRows;
    float* sums =
        static_cast<float*>(p.workspace) + (job.split * p.rows + first_x_row) * stride + row;
    for_each_pair([&](int x_row, float first, float second) {
      *reinterpret_cast<float2*>(sums + x_row * stride) = {first, second};
    });
    return;
  }
  if (row >= p.weight.rows) return;
  if (p.is_gated) {
    T* out = static_cast<T*>(p.out) + first_x_row * p.out_stride + row / 2;
    return for_each_pair(
        [&](int x_row, float gate, float up) { out[x_row * p.out_stride] = gated<T>(gate, up); });
  }
  const bool has_both = row + 1 < p.weight.rows;
  const T* bias = static_cast<const T*>(p.bias) + first_x_row * p.bias_stride + row;
  T* out = static_cast<T*>(p.out) + first_x_row * p.out_stride + row;
  const auto is_paired = [](const void* start, int64_t stride) {
    return stride % 2 == 0 && reinterpret_cast<uintptr_t>(start) % 4 == 0;
  };
  if (!has_both || !is_paired(p.out, p.out_stride) || !is_paired(p.bias, p.bias_stride)) {
    return for_each_pair([&](int x_row, float first, float second) {
      const T* added = bias + x_row * p.bias_stride;
      out[x_row * p.out_stride] = T(p.bias == nullptr ? first : first + float(added[0]));
      if (has_both)
        out[x_row * p.out_stride + 1] = T(p.bias == nullptr ? second : second + float(added[1]));
    });
  }
  // A store could change the bias for all that the compiler knows, so the loads go in batches.
  constexpr int kBatch = Mma::kXRows % 128 == 0 ? 32 : Mma::kXRows / 4;
  const int biased_rows = p.bias == nullptr ? 0 : x_rows;
#pragma unroll
  for (int begin = 0; begin < Mma::kXRows / 4; begin += kBatch) {
    cuda::Half2<T> added[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (x_row_of(begin + i) < biased_rows)
        added[i] =
            *reinterpret_cast<const cuda::Half2<T>*>(bias + x_row_of(begin + i) * p.bias_stride);
    }
    for_each_pair(
        [&](int x_row, float first, float second) {
          const cuda::Half2<T> pair = added[x_row / 8 * 2 + x_row % 2 - begin];
          *reinterpret_cast<uint32_t*>(out + x_row * p.out_stride) =
              cuda::pack_half2<T>(first + float(pair.x), second + float(pair.y));
        },
        begin, begin + kBatch);
  }
}

template <class Format, class T, class Mma, class Memory>
__device__ __forceinline__ void consume(const GemmParams& p, const GemmPlan& plan, Memory& memory) {
  cuda::pdl_wait();
  const int my_row = threadIdx.x / 4 * 2;
  typename decltype(memory.stage_pipeline)::State stage;
  typename decltype(memory.smem_tile_pipeline)::State smem_tile;
  for_each_job(p, plan, [&](const Job& job) {
    if (p.bias_stride != 0 && plan.splits == 1) prefetch_bias<T>(p, job, Mma::kXRows);
    Mma mma;
    const uint8_t* source = p.weight.data + (job.first_row + my_row) * p.weight.row_stride +
                            job.first_column / Format::kValues * Format::kBytes;
    auto previous = smem_tile;
    for (int column = job.first_column; column < job.end_column; column += kTileK) {
#pragma unroll
      for (int part = 0; part < kTileK; part += Memory::kStageColumns) {
        const uint8_t* upper =
            memory.row(stage.slot, my_row) + shift_of<kAlignment<Format>>(source);
        const uint8_t* lower = memory.row(stage.slot, my_row + 1) +
                               shift_of<kAlignment<Format>>(source + p.weight.row_stride);
        source += Memory::kRowBytes;
        memory.stage_pipeline.consumer_wait(stage);
        AOperand<Format, T, Memory::kStageColumns> shares[2] = {
            AOperand<Format, T, Memory::kStageColumns>(upper),
            AOperand<Format, T, Memory::kStageColumns>(lower)};
        memory.stage_pipeline.release(stage);
        stage.advance();
#pragma unroll
        for (int k16 = 0; k16 < Memory::kStageColumns / kK16; ++k16) {
          if (k16 % kK16PerSmemTile == 0) memory.smem_tile_pipeline.consumer_wait(smem_tile);
          mma.add(memory.smem_tiles[smem_tile.slot], k16 % kK16PerSmemTile, [&](uint32_t(&a)[4]) {
            const uint2 first = shares[0].pairs(k16);
            const uint2 second = shares[1].pairs(k16);
            a[0] = first.x, a[1] = second.x, a[2] = first.y, a[3] = second.y;
          });
          if (k16 % kK16PerSmemTile == Mma::kMmasInFlight - 1 &&
              (part > 0 || k16 >= kK16PerSmemTile || column > job.first_column))
            memory.smem_tile_pipeline.release(previous);
          if (k16 % kK16PerSmemTile < kK16PerSmemTile - 1) continue;
          previous = smem_tile;
          smem_tile.advance();
        }
      }
    }
    mma.finish();
    memory.smem_tile_pipeline.release(previous);
    store_results<T>(p, plan, job, job.first_row + my_row, mma);
  });
}

template <class Format, class T, class Mma>
__global__ void __launch_bounds__(kGemmThreads, 1)
    gemm(const GemmParams p, const GemmPlan plan,
         const __grid_constant__ typename Mma::Source source) {
  extern __shared__ __align__(cuda::kSmemTileAlignment) uint8_t tile_bytes[];
  auto& memory = *reinterpret_cast<GemmStorage<Format, Mma>*>(tile_bytes);
  if (threadIdx.x == 0) {
    memory.stage_pipeline.init(kWeightProducers, kConsumerWarps);
    memory.smem_tile_pipeline.init(Mma::kProducers, kConsumerWarps);
    ptx::fence_proxy_async();
  }
  __syncthreads();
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
  }
}

template <class Format, class T, class Mma>
void launch_gemm(const GemmParams& product, const GemmPlan& plan, const Gpu& gpu, Stream stream) {
  cuda::launch(gemm<Format, T, Mma>,
               {.action = "gguf_linear",
                .stream = stream,
                .blocks = plan.blocks,
                .threads = kGemmThreads,
                .shared_bytes = sizeof(GemmStorage<Format, Mma>),
                .pdl = gpu.hopper},
               product, plan, Mma::source_of(product));
}

}  // namespace opkiln::kernels::gguf
