// How the grouped GEMV brings its weights to shared memory.
//
// A stage holds the rows of one step, a tile for each warp
// group, in 16 runs: row g of a tile's upper half comes from run g, and of its lower half from run
// 8 + g. The halves are the same rows of gate and of up, if the product is gated. With 2 groups:
//
//   row of the step    0  1 | 2  3 | 4  5 | ...
//   run                  0  |   1  |   2  |
//   warp group         0  1 | 0  1 | 0  1 |
//
// So even short rows make long copies, and the runs' pitch keeps a tile free of bank conflicts.
#pragma once

#include "kernels/cuda/pipeline.cuh"
#include "kernels/cuda/ptx/tma.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/gguf/cuda/row_copy.cuh"
#include "kernels/gguf/plan/experts.h"

namespace opkiln::kernels::gguf {

// The routed experts' weight, or the shared one's.
struct ExpertSource {
  const ExpertParams& p;
  const GroupedGemvPlan& plan;
  bool is_shared;

  __device__ const ExpertWeight& weight() const { return is_shared ? p.shared : p.routed; }
  __device__ const StageLayout& layout() const { return plan.layouts[is_shared]; }
  __device__ const ExpertMatrices& matrices(bool is_lower) const {
    return is_lower && p.is_gated ? weight().up : weight().first;
  }
  __device__ const uint8_t* row(int expert, int index, bool is_lower) const {
    return matrices(is_lower).data + expert * weight().expert_stride + index * weight().row_stride;
  }
  // A row's scale and its bias.
  template <class T>
  __device__ __forceinline__ float2 affine(int expert, int row, bool is_lower) const {
    const ExpertMatrices& own = matrices(is_lower);
    const int64_t at = int64_t{expert} * p.rows + row;
    return {own.scale == nullptr ? 1 : own.scale[at],
            own.bias == nullptr ? 0 : float(static_cast<const T*>(own.bias)[at])};
  }
  // Where a row is not whole K tiles, the last one moves back to end with the row.
  __device__ int bytes_before(int k_tile) const {
    return min(k_tile * layout().k_tile_bytes, layout().row_bytes - layout().k_tile_bytes);
  }
};

// One warp's view of cuda::Pipeline.
class ExpertStages {
 public:
  using Barriers = cuda::Pipeline<GroupedGemvPlan::kMaxStages>;
  static_assert(sizeof(Barriers) == GroupedGemvPlan::kBarrierBytes);

  __device__ ExpertStages(const GroupedGemvPlan& plan, uint8_t* shared)
      : plan_(plan), shared_(shared) {}

  __device__ void init() const {
    barriers().init_by_block(plan_.uses_tma ? 1 : cuda::kWarpSize,
                             plan_.consumers() * cuda::kWarpSize);
  }

  __device__ void advance() { state_.advance(plan_.stages); }

  __device__ const uint8_t* consumer_wait() const {
    barriers().consumer_wait(state_);
    return stage();
  }
  __device__ void consumer_release() const { barriers().consumer_release(state_); }
  __device__ void producer_acquire() const { barriers().producer_acquire(state_); }

  // By one warp, with a lane for each run. Runs are widened to multiples of 16 bytes.
  __device__ __forceinline__ void fill(ExpertSource source, int expert, int row_step,
                                       int k_tile) const {
    const StageLayout& layout = source.layout();
    const unsigned lane = threadIdx.x % cuda::kWarpSize;
    const int skipped = source.bytes_before(k_tile);
    const int end = min((k_tile + plan_.phase_k_tiles) * layout.k_tile_bytes, layout.row_bytes);
    ptx::Mbarrier& full = barriers().full[state_.stage];
    int total = 0;
#pragma unroll 1
    for (unsigned run = lane; run - lane < layout.runs; run += cuda::kWarpSize) {
      const int row = plan_.row_of(row_step, run % 8, run & 8) + run / 16;
      const int rows = run < layout.runs ? min(layout.run_rows, source.p.rows - row) : 0;
      const uint8_t* first = source.row(expert, row, run & 8) + skipped;
      const int shift = shift_of<1>(first);
      const int bytes =
          rows > 0 ? (shift + (rows - 1) * layout.row_bytes + end - skipped + 15) & ~15 : 0;
      total += bytes;
#if __CUDA_ARCH__ >= 900
      if (plan_.uses_tma && bytes > 0)
        ptx::cp_async_bulk(stage() + run * layout.pitch, first - shift, bytes, full,
                           ptx::createpolicy(/*is_last_use=*/true));
#endif
      if (!plan_.uses_tma)
        copy_runs(stage() + (run - lane) * layout.pitch, layout.pitch,
                  min<int>(layout.runs - (run - lane), cuda::kWarpSize), first - shift, bytes);
    }
    if (!plan_.uses_tma) return full.cp_async_arrive();
#if __CUDA_ARCH__ >= 900
    total = __reduce_add_sync(cuda::kAllLanes, total);
    if (lane == 0) full.arrive_expect_tx(total);
#endif
  }

 private:
  __device__ Barriers& barriers() const { return *reinterpret_cast<Barriers*>(shared_); }
  __device__ uint8_t* stage() const {
    return shared_ + plan_.stages_offset + state_.stage * plan_.stage_bytes;
  }

  // Eight lanes copy each of the runs that the first lanes have. Following the cache lines gains
  // nothing here.
  __device__ __forceinline__ static void copy_runs(uint8_t* into, int pitch, int runs,
                                                   const uint8_t* own, int own_bytes) {
    const uint64_t policy = ptx::createpolicy(/*is_last_use=*/true);
    into = ptx::non_uniform(into);
#pragma unroll 1
    for (int run = threadIdx.x % cuda::kWarpSize / kRowLanes; run < runs;
         run += cuda::kWarpSize / kRowLanes) {
      const auto* from = reinterpret_cast<const uint8_t*>(
          __shfl_sync(cuda::kAllLanes, reinterpret_cast<uintptr_t>(own), run));
      const int bytes = __shfl_sync(cuda::kAllLanes, own_bytes, run);
      copy_own_pieces(into + run * pitch, from, place_in_line(), bytes, policy);
    }
  }

  const GroupedGemvPlan& plan_;
  uint8_t* const shared_;
  Barriers::State state_;
};

}  // namespace opkiln::kernels::gguf
