// Multiplies 16-bit x by a packed weight in tiles of 128 weight rows by 32 or more rows of x.
//
// Blocks stay resident and take jobs in turn: a tile, or one split of its depth. Three warps copy
// packed rows into one ring, and a fourth copies slabs of x into another. Eight warps each unpack
// 16 weight rows into registers, as the left factor, and multiply. An `Engine` supplies what
// differs between mma and wgmma: how x arrives, and the product.
//
// A lane's two weight rows are neighbours, so that it stores its results in pairs. To keep the
// reads free of bank conflicts, a stage holds the even rows first and then the odd ones.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/opaque.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/pipeline.cuh"
#include "kernels/cuda/swizzle.cuh"
#include "kernels/gguf/cuda/epilogue.cuh"
#include "kernels/gguf/cuda/gemm/a_operand.cuh"
#include "kernels/gguf/plan/plan.h"
#include "kernels/gguf/cuda/row_copy.cuh"

namespace opkiln::kernels::gguf {

inline constexpr int kMultiplyingWarps = TilePlan::kWeightRows / 16;
inline constexpr int kWeightCopiers = 3 * cuda::kWarpSize;
inline constexpr int kTileThreads = (kMultiplyingWarps + 1) * cuda::kWarpSize + kWeightCopiers;
inline constexpr int kSlabRuns = cuda::kSlabColumns / kRun;

struct Job {
  int64_t first_row;
  int64_t first_x_row;
  int split;
  int first_column;
  int end_column;  // a whole number of spans on

  // Weight tiles change fastest: they are the smaller thing to read again.
  __device__ Job(const Product& p, const TilePlan& plan, int index)
      : first_row(int64_t{index % plan.weight_tiles} * TilePlan::kWeightRows),
        first_x_row(int64_t{index / plan.weight_tiles / plan.splits} * plan.x_rows),
        split(index / plan.weight_tiles % plan.splits),
        first_column(split * plan.spans_per_split * kSpan),
        end_column(lesser(first_column + plan.spans_per_split * kSpan,
                          round_up<int>(p.weight.columns, kSpan))) {}
};

template <class Body>
__device__ __forceinline__ void for_each_job(const Product& p, const TilePlan& plan, Body body) {
  for (int index = blockIdx.x; index < plan.weight_tiles * plan.x_tiles * plan.splits;
       index += gridDim.x) {
    body(Job(p, plan, index));
  }
}

template <class Format, class Engine>
struct TileMemory {
  // A stage holds a span of each row, or part of one where that would be too much.
  static constexpr int kStageColumns = !kIsQuantized<Format>              ? cuda::kSlabColumns
                                       : Format::kBytes > Format::kValues ? kSpan / 2
                                                                          : kSpan;
  static constexpr int kRowBytes = kStageColumns / Format::kValues * Format::kBytes;
  static constexpr int kPitch = pitch_for(kRowBytes, kAlignment<Format>);
  static constexpr int kStageBytes = TilePlan::kWeightRows * kPitch;
  static constexpr int kSlabBytes = Engine::kXRows * cuda::kSlabRowBytes;
  static constexpr int kRoom = Engine::kSharedBytes - 512;  // the rest is for the barriers
  static constexpr int kStages =
      greater(2, lesser(4, (kRoom - Engine::kLeastSlabs * kSlabBytes) / kStageBytes));
  static constexpr int kSlabs = lesser(12, (kRoom - kStages * kStageBytes) / kSlabBytes);
  static_assert(kSlabs >= 2);

  uint8_t slabs[kSlabs][kSlabBytes];
  uint8_t stages[kStages][kStageBytes];
  cuda::Ring<kSlabs> slab_ring;
  cuda::Ring<kStages> stage_ring;

  __device__ uint8_t* row(int stage, int index) {
    return stages[stage] + (index / 2 + index % 2 * (TilePlan::kWeightRows / 2)) * kPitch;
  }
};

template <class Format, class Memory>
__device__ __forceinline__ void copy_weights(const Product& p, const TilePlan& plan, Memory& memory,
                                             int thread) {
  constexpr int kPieces = ceil_div(Memory::kRowBytes + 16 - kAlignment<Format>, 16);
  constexpr int kRowsAtOnce = kWeightCopiers / kPieces / 2 * 2;
  const Weight& weight = p.weight;
  const int row_bytes = weight.columns / Format::kValues * Format::kBytes;
  const auto bytes_before = [](int column) { return column / Format::kValues * Format::kBytes; };

  const Job opening(p, plan, blockIdx.x);
  for (int64_t row = opening.first_row + thread;
       row < lesser(opening.first_row + TilePlan::kWeightRows, weight.rows);
       row += kWeightCopiers) {
    const int skipped = bytes_before(opening.first_column);
    const uint8_t* first = weight.data + row * weight.row_stride + skipped;
    ptx::prefetch_line(first);
    ptx::prefetch_line(first + lesser(row_bytes - skipped, Memory::kRowBytes) - 1);
  }
  cuda::await_previous_kernel();

  const int my_row = thread / kPieces;
  const int at = thread % kPieces * 16;
  const int64_t step = kRowsAtOnce * weight.row_stride;
  typename decltype(memory.stage_ring)::Turn turn;
  for_each_job(p, plan, [&](const Job& job) {
    const int rows =
        my_row < kRowsAtOnce
            ? lesser<int64_t>(TilePlan::kWeightRows, weight.rows - job.first_row) - my_row
            : 0;
    for (int column = job.first_column; column < job.end_column; column += Memory::kStageColumns) {
      const uint8_t* first =
          weight.data + (job.first_row + my_row) * weight.row_stride + bytes_before(column);
      const int bytes = row_bytes - bytes_before(column);
      uint8_t* into = memory.row(turn.slot, my_row);
      memory.stage_ring.await_empty(turn);
      if (bytes >= 16 * kPieces) {
        const uint8_t* piece = first + at;
#pragma unroll
        for (int row = 0; row < TilePlan::kWeightRows; row += kRowsAtOnce) {
          if (row < rows)
            ptx::copy_up_to_16_bytes(into + at + row / 2 * Memory::kPitch,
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
      memory.stage_ring.filled[turn.slot].arrive_after_copies();
      turn.advance();
    }
  });
  ptx::commit_copies();
  ptx::await_copies<0>();
}

template <class Engine, class Memory>
__device__ __forceinline__ void copy_x(const Product& p, const TilePlan& plan,
                                       const typename Engine::Source& source, Memory& memory) {
  cuda::await_previous_kernel();
  typename decltype(memory.slab_ring)::Turn turn;
  for_each_job(p, plan, [&](const Job& job) {
    for (int column = job.first_column; column < job.end_column; column += cuda::kSlabColumns) {
      memory.slab_ring.await_empty(turn);
      Engine::copy_slab(p, source, memory.slabs[turn.slot], job.first_x_row, column,
                        memory.slab_ring.filled[turn.slot]);
      turn.advance();
    }
  });
  ptx::commit_copies();
  ptx::await_copies<0>();
}

// A thread takes one row of x.
template <class T>
__device__ __forceinline__ void prefetch_bias(const Product& p, const Job& job, int x_rows) {
  const int64_t x_row = job.first_x_row + threadIdx.x;
  if (threadIdx.x >= x_rows || x_row >= p.rows) return;
  const T* row = static_cast<const T*>(p.bias) + x_row * p.bias_stride;
  ptx::prefetch_line(row + job.first_row);
  ptx::prefetch_line(row + lesser(job.first_row + TilePlan::kWeightRows, p.weight.rows) - 1);
}

// `row` is the first of this lane's two weight rows.
template <class T, class Engine>
__device__ __forceinline__ void store_results(const Product& p, const TilePlan& plan,
                                              const Job& job, int64_t row, const Engine& engine) {
  const int64_t first_x_row = job.first_x_row + threadIdx.x % 4 * 2;
  const int x_rows = lesser<int64_t>(p.rows - first_x_row, Engine::kXRows);
  const auto x_row_of = [](int i) { return i / 2 * 8 + i % 2; };
  const auto for_each_pair = [&](auto store, int begin = 0, int end = Engine::kXRows / 4) {
#pragma unroll
    for (int i = begin; i < end; ++i) {
      if (x_row_of(i) < x_rows)
        store(x_row_of(i), engine.result(i / 2 * 4 + i % 2), engine.result(i / 2 * 4 + i % 2 + 2));
    }
  };
  if (plan.splits > 1) {
    const int stride = plan.weight_tiles * TilePlan::kWeightRows;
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
  constexpr int kBatch = Engine::kXRows % 128 == 0 ? 32 : Engine::kXRows / 4;
  const int biased_rows = p.bias == nullptr ? 0 : x_rows;
#pragma unroll
  for (int begin = 0; begin < Engine::kXRows / 4; begin += kBatch) {
    cuda::Pair<T> added[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (x_row_of(begin + i) < biased_rows)
        added[i] =
            *reinterpret_cast<const cuda::Pair<T>*>(bias + x_row_of(begin + i) * p.bias_stride);
    }
    for_each_pair(
        [&](int x_row, float first, float second) {
          const cuda::Pair<T> pair = added[x_row / 8 * 2 + x_row % 2 - begin];
          *reinterpret_cast<uint32_t*>(out + x_row * p.out_stride) =
              cuda::narrow_pair<T>(first + float(pair.x), second + float(pair.y));
        },
        begin, begin + kBatch);
  }
}

template <class Format, class T, class Engine, class Memory>
__device__ __forceinline__ void multiply_jobs(const Product& p, const TilePlan& plan,
                                              Memory& memory) {
  cuda::await_previous_kernel();
  const int my_row = threadIdx.x / 4 * 2;
  typename decltype(memory.stage_ring)::Turn stage;
  typename decltype(memory.slab_ring)::Turn slab;
  for_each_job(p, plan, [&](const Job& job) {
    if (p.bias_stride != 0 && plan.splits == 1) prefetch_bias<T>(p, job, Engine::kXRows);
    Engine engine;
    const uint8_t* source = p.weight.data + (job.first_row + my_row) * p.weight.row_stride +
                            job.first_column / Format::kValues * Format::kBytes;
    auto previous = slab;
    for (int column = job.first_column; column < job.end_column; column += kSpan) {
#pragma unroll
      for (int part = 0; part < kSpan; part += Memory::kStageColumns) {
        const uint8_t* upper =
            memory.row(stage.slot, my_row) + shift_of<kAlignment<Format>>(source);
        const uint8_t* lower = memory.row(stage.slot, my_row + 1) +
                               shift_of<kAlignment<Format>>(source + p.weight.row_stride);
        source += Memory::kRowBytes;
        memory.stage_ring.await_full(stage);
        RowShare<Format, T, Memory::kStageColumns> shares[2] = {
            RowShare<Format, T, Memory::kStageColumns>(upper),
            RowShare<Format, T, Memory::kStageColumns>(lower)};
        memory.stage_ring.release(stage);
        stage.advance();
#pragma unroll
        for (int run = 0; run < Memory::kStageColumns / kRun; ++run) {
          if (run % kSlabRuns == 0) memory.slab_ring.await_full(slab);
          engine.add(memory.slabs[slab.slot], run % kSlabRuns, [&](uint32_t(&a)[4]) {
            const uint2 first = shares[0].pairs(run);
            const uint2 second = shares[1].pairs(run);
            a[0] = first.x, a[1] = second.x, a[2] = first.y, a[3] = second.y;
          });
          if (run % kSlabRuns == Engine::kRunsInFlight - 1 &&
              (part > 0 || run >= kSlabRuns || column > job.first_column))
            memory.slab_ring.release(previous);
          if (run % kSlabRuns < kSlabRuns - 1) continue;
          previous = slab;
          slab.advance();
        }
      }
    }
    engine.finish();
    memory.slab_ring.release(previous);
    store_results<T>(p, plan, job, job.first_row + my_row, engine);
  });
}

template <class Format, class T, class Engine>
__global__ void __launch_bounds__(kTileThreads, 1)
    multiply_tiles(const Product p, const TilePlan plan,
                   const __grid_constant__ typename Engine::Source source) {
  extern __shared__ __align__(cuda::kSlabAlignment) uint8_t tile_bytes[];
  auto& memory = *reinterpret_cast<TileMemory<Format, Engine>*>(tile_bytes);
  if (threadIdx.x == 0) {
    memory.stage_ring.init(kWeightCopiers, kMultiplyingWarps);
    memory.slab_ring.init(Engine::kCopiers, kMultiplyingWarps);
    ptx::publish_barriers();
  }
  __syncthreads();
  cuda::release_next_kernel();

  const int copier = static_cast<int>(threadIdx.x) - kMultiplyingWarps * cuda::kWarpSize;
  if (ptx::uniform_warp_index() >= kMultiplyingWarps) {
    Engine::become_copier();
    if (ptx::uniform_warp_index() < kMultiplyingWarps + kWeightCopiers / cuda::kWarpSize) {
      copy_weights<Format>(p, plan, memory, copier);
    } else if (Engine::copies_x()) {
      copy_x<Engine>(p, plan, source, memory);
    }
  } else {
    Engine::become_multiplier();
    multiply_jobs<Format, T, Engine>(p, plan, memory);
  }
}

template <class Format, class T, class Engine>
void launch_tiles(const Product& product, const TilePlan& plan, const Gpu& gpu, Stream stream) {
  cuda::launch(multiply_tiles<Format, T, Engine>,
               {.action = "gguf_linear",
                .stream = stream,
                .blocks = plan.blocks,
                .threads = kTileThreads,
                .shared_bytes = sizeof(TileMemory<Format, Engine>),
                .starts_early = gpu.hopper},
               product, plan, Engine::source_of(product));
}

}  // namespace opkiln::kernels::gguf
