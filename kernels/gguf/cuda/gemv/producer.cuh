// The GEMV's shared memory, and the threads that fill it.
//
//   | barriers | squares for the norm | codebook | stage 0 | stage 1 | ... | accumulators |
//
// A stage holds either a phase's K tiles of 16 weight rows, or the same columns of some rows of x.
//
// The copies have threads of their own, since their address arithmetic would be a third of the
// consumers' instructions. They mark the weight for early eviction from L2, which then keeps a
// model's instructions and activations. Before sm_90 a prefetch has no such mark, and so loses.
//
// Before pdl_wait() the weight is only prefetched, unless no kernel can be writing it. More than
// two or three steps hold up x. Prefetching the next GEMV's weight from this one gains nothing: L2
// delivers only 5 TB/s, and the small kernels between would wait behind it.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pipeline.cuh"
#include "kernels/cuda/ptx/tma.cuh"
#include "kernels/gguf/cuda/row_copy.cuh"
#include "kernels/gguf/cuda/scheduler.cuh"

namespace opkiln::kernels::gguf {

// One side's view of cuda::Pipeline, with as many stages as the plan has.
class GemvStages {
 public:
  __device__ GemvStages(uint8_t* shared, int codebook_bytes, const GemvPlan& plan)
      : shared_(shared), codebook_bytes_(codebook_bytes), plan_(plan) {}

  __device__ void init() const {
    pipeline().init_by_block(plan_.uses_tma ? 1 : GemvPlan::kCpAsyncThreads, plan_.warps() * 32,
                             plan_.stages);
  }

  __device__ uint8_t* codebook() const { return shared_ + GemvPlan::kFixedBytes; }
  __device__ uint8_t* end() const { return stage(plan_.stages); }
  __device__ uint8_t* stage() const { return stage(state_.stage); }
  __device__ ptx::Mbarrier& full() const { return pipeline().full[state_.stage]; }
  __device__ void go_to(int stage) { state_.stage = stage; }
  __device__ void advance() { state_.advance(plan_.stages); }

  __device__ uint8_t* producer_acquire() const {
    pipeline().producer_acquire(state_);
    return stage(state_.stage);
  }
  __device__ const uint8_t* consumer_wait() const {
    pipeline().consumer_wait(state_);
    return stage(state_.stage);
  }
  __device__ void consumer_release() {
    pipeline().consumer_release(state_);
    advance();
  }

 private:
  using Pipeline = cuda::Pipeline<GemvPlan::kMaxStages>;
  static_assert(sizeof(Pipeline) == GemvPlan::kBarrierBytes);

  __device__ Pipeline& pipeline() const { return *reinterpret_cast<Pipeline*>(shared_); }
  __device__ uint8_t* stage(int index) const {
    return codebook() + codebook_bytes_ + index * GemvPlan::kTileRows * plan_.pitch;
  }

  uint8_t* shared_;
  int codebook_bytes_;
  const GemvPlan& plan_;
  Pipeline::State state_;
};

// What one step copies: the same stretch of up to 16 rows.
struct Step {
  const uint8_t* first;
  int64_t stride;
  int rows;
  int bytes;       // whole K tiles
  int bytes_left;  // in a row, which is less where the last K tile is cut short
};

// Calls `body(row, first, bytes)` with each row's stretch widened to multiples of 16. The plan
// allows TMA copies only where that stays within the weight.
template <int kAlignment, class Body>
__device__ __forceinline__ void for_each_widened_row(const Step& step, Body body) {
  const uint8_t* first = step.first;
#pragma unroll 4
  for (int row = 0; row < step.rows; ++row, first += step.stride) {
    const int shift = shift_of<kAlignment>(first);
    body(row, first - shift, kAlignment == 16 ? step.bytes : (shift + step.bytes + 15) & ~15);
  }
}

// By one thread.
template <int kAlignment>
__device__ __forceinline__ void copy_with_tma(const Step& step, uint8_t* stage, int pitch,
                                              ptx::Mbarrier& full, uint64_t policy) {
  int total = 0;
  for_each_widened_row<kAlignment>(step, [&](int row, const uint8_t* first, int bytes) {
    ptx::cp_async_bulk(stage + row * pitch, first, bytes, full, policy);
    total += bytes;
  });
  full.arrive_expect_tx(total);
}

// Each number once, in some order.
__device__ __forceinline__ int cp_async_thread() { return threadIdx.x % GemvPlan::kCpAsyncThreads; }

// By kCpAsyncThreads threads, each of which takes the same pieces of every row.
__device__ __forceinline__ void copy_x_with_cp_async(const Step& step, uint8_t* stage, int pitch,
                                                     ptx::Mbarrier& full) {
#pragma unroll 1
  for (int at = 16 * cp_async_thread(); at < step.bytes; at += 16 * GemvPlan::kCpAsyncThreads) {
    const uint8_t* from = step.first + at;
    uint8_t* to = stage + at;
#pragma unroll 1
    for (int rows = step.rows; rows > 0; --rows, from += step.stride, to += pitch)
      ptx::cp_async_zfill(to, from, at >= step.bytes_left);
  }
  full.cp_async_arrive();
}

// A thread's share of a phase of the weight: every eighth piece of one row in each tile. These
// warps take turns with the consumers, so each instruction of a step delays the next stage.
template <class Format>
class CpAsyncPhase {
 public:
  // `step` is the first tile's, and `rows` counts from there to the weight's end.
  __device__ CpAsyncPhase(const Step& step, int rows, int pitch)
      : first_(step.first + own_row() * step.stride),
        rows_(rows - own_row()),
        row_offset_(own_row() * pitch),
        bytes_left_(step.bytes_left) {
    const int shift = shift_of<kAlignment<Format>>(first_);  // of rows 16 apart too
    from_ = first_ - shift;
    own_ = first_own_piece(from_);
    end_ = shift + step.bytes;
    whole_ = max(min(end_, shift + step.bytes_left - 15), 0);
  }

  // `stage` is non_uniform().
  __device__ __forceinline__ void copy_tile(const Weight& weight, uint8_t* stage, uint64_t policy) {
    if (rows_ > 0) {
      uint8_t* row = stage + row_offset_;
      copy_own_pieces<kBatchBytes>(row, from_, own_, whole_, policy);
#pragma unroll 1
      for (int at = own_ + round_up<unsigned>(max(whole_ - own_, 0), kPieceStride); at < end_;
           at += kPieceStride)
        copy_piece<kAlignment<Format>>(row, at, first_, bytes_left_, end_of<Format>(weight));
    }
    rows_ -= GemvPlan::kTileRows;
    first_ += GemvPlan::kTileRows * weight.row_stride;
    from_ += GemvPlan::kTileRows * weight.row_stride;
  }

 private:
  static_assert(GemvPlan::kCpAsyncThreads == kRowLanes * GemvPlan::kTileRows);
  // Eight K tiles are the usual phase.
  static constexpr int kBatchBytes =
      round_up(min(8 * kKTileBytes<Format> + 16 - kAlignment<Format>, 2304), kPieceStride);

  __device__ static int own_row() { return cp_async_thread() / kRowLanes; }

  const uint8_t* first_;
  const uint8_t* from_;
  int rows_;
  int row_offset_;
  int bytes_left_;
  int end_;    // of the row in shared memory
  int whole_;  // pieces that start before this are whole
  int own_;
};

template <class Format>
__device__ __forceinline__ Step weight_step(const GemmParams& p, const GemvPlan& plan,
                                            const GemvJob& job, int column, int tile) {
  const int64_t row = job.first_row + tile * GemvPlan::kTileRows;
  const unsigned left = job.end_column - column;
  return {
      p.weight.data + row * p.weight.row_stride + unsigned(column) / kTileK * kKTileBytes<Format>,
      p.weight.row_stride, int(min<int64_t>(GemvPlan::kTileRows, p.weight.rows - row)),
      int(min<unsigned>(plan.k_tiles, ceil_div<unsigned>(left, kTileK)) * kKTileBytes<Format>),
      int(left / Format::kValues * Format::kBytes)};
}

// By one thread of each consumer warp, before pdl_wait(). The first stages are left for x.
template <class Format>
__device__ __forceinline__ void start_weights(const GemmParams& p, const GemvPlan& plan,
                                              const GemvJob& job, GemvStages pipeline, int warp) {
  const uint64_t policy = ptx::createpolicy(plan.passes == 1);
#pragma unroll 1
  for (int i = warp; i < plan.first_steps; i += plan.warps()) {
    const int column = job.first_column + i / job.tiles * plan.k_tiles * kTileK;
    if (column >= job.end_column) return;
    const Step step = weight_step<Format>(p, plan, job, column, i % job.tiles);
    if (plan.reads_early && i < job.tiles) {
      pipeline.go_to(ceil_div(job.x_rows, plan.x_rows_per_step) + i);
      copy_with_tma<kAlignment<Format>>(step, pipeline.producer_acquire(), plan.pitch,
                                        pipeline.full(), policy);
    } else {
      for_each_widened_row<kAlignment<Format>>(step, [&](int, const uint8_t* first, int bytes) {
        ptx::cp_async_bulk_prefetch(first, bytes, policy);
      });
    }
  }
}

template <class Format, class T, bool kUsesTma>
__device__ __forceinline__ void produce(const GemmParams& p, const GemvPlan& plan,
                                        const GemvJob& job, GemvStages pipeline) {
  const int columns = job.end_column;
  const int phase_columns = plan.k_tiles * kTileK;
  const uint64_t policy = ptx::createpolicy(plan.passes == 1);
  // After each step that it starts, the producer waits until at most so many are on their way.
  auto await_at_most = [oldest = pipeline, flying = 0](int steps) mutable {
    for (++flying; flying > steps; --flying, oldest.advance()) oldest.consumer_wait();
  };
  // With more rows, the prefetches of the kernels that follow would hold up this one's loads.
  if (plan.x_pairs == 1) cuda::pdl_trigger();

  for (int column = job.first_column; column < columns; column += phase_columns) {
#pragma unroll 1
    for (int row = 0; row < job.x_rows; row += plan.x_rows_per_step) {
      const Step step{
          reinterpret_cast<const uint8_t*>(static_cast<const T*>(p.x) +
                                           (job.first_x_row + row) * p.x_stride + column),
          p.x_stride * int(sizeof(T)), min(plan.x_rows_per_step, job.x_rows - row),
          min(phase_columns, round_up(columns - column, kTileK)) * int(sizeof(T)),
          (columns - column) * int(sizeof(T))};
      uint8_t* stage = pipeline.producer_acquire();
      cuda::pdl_wait();  // as late as can be; after the first time it costs nothing
      if constexpr (kUsesTma) {
        copy_with_tma<16>(step, stage, plan.x_pitch, pipeline.full(), ptx::createpolicy(false));
      } else {
        copy_x_with_cp_async(step, stage, plan.x_pitch, pipeline.full());
      }
      pipeline.advance();
      await_at_most(plan.stages - 1);
    }
    CpAsyncPhase<Format> phase(weight_step<Format>(p, plan, job, column, 0),
                               p.weight.rows - job.first_row, plan.pitch);
#pragma unroll 1
    for (int tile = 0; tile < job.tiles; ++tile) {
      if constexpr (kUsesTma) {
        const Step step = weight_step<Format>(p, plan, job, column, tile);
        uint8_t* stage = pipeline.producer_acquire();
        if (!plan.reads_early || tile >= plan.first_steps || column > job.first_column)
          copy_with_tma<kAlignment<Format>>(step, stage, plan.pitch, pipeline.full(), policy);
      } else {
        uint8_t* stage = ptx::non_uniform(pipeline.stage());
        pipeline.producer_acquire();
        phase.copy_tile(p.weight, stage, policy);
        pipeline.full().cp_async_arrive();
      }
      pipeline.advance();
      await_at_most(plan.steps_in_flight - 1);
    }
  }
  cuda::pdl_trigger();
  ptx::cp_async_commit_group();
  ptx::cp_async_wait_group<0>();
}

}  // namespace opkiln::kernels::gguf
