// The grouped GEMV, for a few rows of x in each group. It is persistent and warp-specialized.
//
// The row steps of all groups lie end to end, and each block takes an equal stretch. Its consumers
// leave a step's results in cells of four, as mma has them, for the epilogue's
// warps, in which a thread adds up a cell over the splits of K and stores it.
#pragma once

#include "kernels/gguf/cuda/experts/mainloop.cuh"

namespace opkiln::kernels::gguf {

using ResultPipeline = cuda::Pipeline<GroupedGemvPlan::kBuffers>;

// Of a warp's tile.
template <int kXRows>
inline constexpr int kCellsLog2 = std::countr_zero(4u * kXRows);

// What follows the stages in shared memory.
struct GroupedMemory {
  __device__ GroupedMemory(const GroupedGemvPlan& plan, uint8_t* shared)
      : pipeline(*reinterpret_cast<ResultPipeline*>(shared + plan.results_offset)),
        cells(reinterpret_cast<float4*>(&pipeline + 1)),
        groups(
            reinterpret_cast<moe::Group*>(cells + GroupedGemvPlan::kBuffers * plan.buffer_cells)) {}

  ResultPipeline& pipeline;
  float4* cells;
  moe::Group* groups;  // of this block
};

template <class T>
struct GroupedConsumer {
  __device__ __forceinline__ const T* x_row(int row) const {
    if (row >= group->rows) return nullptr;
    const int place = group->first + row;
    const int64_t index = p.pairs_per_x_row == 0 ? place
                          : place >= p.pairs     ? place - p.pairs
                                                 : p.groups.pairs[place] / p.pairs_per_x_row;
    return static_cast<const T*>(p.x) + index * p.columns;
  }

  template <class Format>
  __device__ __forceinline__ void add(const TwoRowMma<Format, T, kCompactShare<Format>>& mma,
                                      auto upper, auto lower, bool is_first) {
    const float product = mma.multiply(upper, lower);
    float& sum = reinterpret_cast<float*>(buffer(is_first))[threadIdx.x];
    sum = fmaf(product, mma.kUnit, is_first ? 0 : sum);
  }

  template <class Format, int kXRows>
  __device__ __forceinline__ void add(const WarpMma<Format, T, kXRows, kCompactShare<Format>>& mma,
                                      auto upper, auto lower, bool is_first) {
    constexpr int kN8Tiles = kXRows / 8;
    float products[kN8Tiles][4];
    mma.multiply(upper, lower, products);
    float4* cells = buffer(is_first) + threadIdx.x +
                    threadIdx.x / cuda::kWarpSize * cuda::kWarpSize * (kN8Tiles - 1);
#pragma unroll
    for (int n8 = 0; n8 < kN8Tiles; ++n8) {
      float4& cell = cells[n8 * cuda::kWarpSize];
      const float4 sum = is_first ? float4{} : cell;
      const float* more = products[n8];
      cell = {fmaf(more[0], mma.kUnit, sum.x), fmaf(more[1], mma.kUnit, sum.y),
              fmaf(more[2], mma.kUnit, sum.z), fmaf(more[3], mma.kUnit, sum.w)};
    }
  }

  __device__ void end_rows() {
    memory.pipeline.full[state.stage].arrive();
    state.advance();
  }

  __device__ float4* buffer(bool is_first) const {
    if (is_first) memory.pipeline.producer_acquire(state);
    return memory.cells + state.stage * buffer_cells;
  }

  const ExpertParams& p;
  GroupedMemory memory;
  int buffer_cells;
  const moe::Group* group;
  ResultPipeline::State state;
};

// A block's row steps: all of routed experts or all of the shared one, so that it has one format.
class Stretch {
 public:
  // Also lists the block's groups, before a block barrier.
  __device__ __forceinline__ Stretch(const ExpertParams& p, const GroupedGemvPlan& plan,
                                     moe::Group* groups) {
    const int2 routed = __ldcg(reinterpret_cast<const int2*>(p.groups.counts));
    const int shared_groups = ceil_div(p.shared_rows, p.groups.sizes.rows[0]);
    const float shared_time = shared_groups * time_of(min(p.shared_rows, p.groups.sizes.rows[0]));
    const int counts[kLists] = {routed.x, routed.y};
    float time = 0;
#pragma unroll
    for (int i = 0; i < kLists; ++i) time += counts[i] * time_of(p.groups.sizes.rows[i]);
    const int shared_blocks =
        min<int>(ceilf(__fdividef(shared_time * gridDim.x, time + shared_time + 1)), gridDim.x - 1);
    is_shared = blockIdx.x < shared_blocks;

    const int blocks = is_shared ? shared_blocks : gridDim.x - shared_blocks;
    const float share = __fdividef((is_shared ? shared_groups : time) * plan.row_steps, blocks);
    const auto first_of = [&](int block) {
      float left = block == blocks ? INFINITY : __fmul_rn(block, share);
      if (is_shared) return int(fminf(left, shared_groups * plan.row_steps));
      int step = 0;
#pragma unroll
      for (int i = 0; i < kLists; ++i) {
        const float each = time_of(p.groups.sizes.rows[i]);
        step += int(fminf(__fdividef(fmaxf(left, 0), each), counts[i] * plan.row_steps));
        left = __fmaf_rn(-each, counts[i] * plan.row_steps, left);
      }
      return step;
    };
    const int own = blockIdx.x - (is_shared ? 0 : shared_blocks);
    const int begin = ptx::uniform(first_of(own));
    const int first_group = begin / plan.row_steps;
    first_step = begin - first_group * plan.row_steps;
    count = ptx::uniform(first_of(own + 1)) - begin;

    for (int i = threadIdx.x; count > 0 && i * plan.row_steps < first_step + count;
         i += blockDim.x) {
      int index = first_group + i;
      const int first = index * p.groups.sizes.rows[0];
      int4 entry{0, p.pairs + first, min(p.groups.sizes.rows[0], p.shared_rows - first)};
      if (!is_shared) {
        if (index >= counts[0]) index += p.groups.capacity - counts[0];
        entry = __ldcg(reinterpret_cast<const int4*>(p.groups.lists) + index);
      }
      reinterpret_cast<int4*>(groups)[i] = entry;
    }
  }

  // Calls `body(group, row_step)` for each in turn.
  template <class Body>
  __device__ __forceinline__ void for_each_step(const GroupedGemvPlan& plan,
                                                const moe::Group* group, Body body) const {
#pragma unroll 1
    for (int left = count, step = first_step; left > 0; --left) {
      body(*group, step);
      if (++step == plan.row_steps) step = 0, ++group;
    }
  }

  bool is_shared;
  int first_step;  // of the first group
  int count;

 private:
  static constexpr int kLists = 2;

  // Of a step, by its rows of x.
  __device__ static float time_of(int rows) { return rows > 8 ? 13 : rows > 2 ? 10 : 9; }
};

// The producers take the stages in turn.
__device__ __forceinline__ void produce_steps(ExpertSource source, const GroupedGemvPlan& plan,
                                              Stretch stretch, uint8_t* shared, int producer) {
  ExpertStages pipeline(plan, shared);
  int turn = producer;
  stretch.for_each_step(plan, GroupedMemory(plan, shared).groups,
                        [&](const moe::Group& group, int step) {
#pragma unroll 1
                          for (int k_tile = 0; k_tile < plan.k_tiles;
                               k_tile += plan.phase_k_tiles, pipeline.advance()) {
                            if (turn == 0) {
                              pipeline.producer_acquire();
                              pipeline.fill(source, group.expert, step, k_tile);
                            }
                            turn = (turn == 0 ? plan.producers : turn) - 1;
                          }
                        });
  ptx::cp_async_commit_group();
  ptx::cp_async_wait_group<0>();
}

template <class T, int kWide, int kNarrow>
__device__ __forceinline__ void store_steps(ExpertSource source, const GroupedGemvPlan& plan,
                                            Stretch stretch, uint8_t* shared, int thread) {
  const ExpertParams& p = source.p;
  const GroupedMemory memory(plan, shared);
  ResultPipeline::State state;
  stretch.for_each_step(plan, memory.groups, [&](moe::Group group, int step) {
    const int cells_log2 = group.rows > kNarrow ? kCellsLog2<kWide> : kCellsLog2<kNarrow>;
#pragma unroll 1
    for (int i = thread; i < plan.warp_groups << cells_log2; i += plan.storing_threads()) {
      const int warp_group = i >> cells_log2;
      const unsigned cell = i - (warp_group << cells_log2);
      const bool has_two_rows = cells_log2 == 3;
      const int x_row = has_two_rows ? 0 : cell / cuda::kWarpSize * 8 + cell % 4 * 2;
      const int row = plan.row_of(step, has_two_rows ? cell : cell / 4 % 8, false) + warp_group;
      if (x_row >= group.rows || row >= p.rows) continue;
      const bool has_lower = row + plan.half_rows < p.rows;
      const float2 upper = source.affine<T>(group.expert, row, false);
      const float2 lower = source.affine<T>(group.expert, row + has_lower * plan.half_rows, true);
      memory.pipeline.consumer_wait(state);
      const float4* parts = memory.cells + state.stage * plan.buffer_cells +
                            (warp_group * plan.splits << cells_log2) + cell;
      float4 sum = {};
#pragma unroll 4
      for (int split = 0; split < plan.splits; ++split) {
        const float4 more = parts[split << cells_log2];
        sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
      }
      T* out = static_cast<T*>(p.out) + int64_t{group.first + x_row} * p.rows + row;
#pragma unroll
      for (int k = 0; k < 2; ++k, out += p.rows) {
        const float first = fmaf(k == 0 ? sum.x : sum.y, upper.x, upper.y);
        const float second = fmaf(k == 0 ? sum.z : sum.w, lower.x, lower.y);
        if (x_row + k >= group.rows) break;
        out[0] = T(p.is_gated ? gate_for<T>(first, second, p.gate) : first);
        if (!p.is_gated && has_lower) out[plan.half_rows] = T(second);
      }
    }
    __syncwarp();
    memory.pipeline.consumer_wait(state);
    memory.pipeline.consumer_release(state);
    state.advance();
  });
}

// For groups of up to kWide rows, and then those of up to kNarrow.
template <class T, int kWide, int kNarrow>
__global__ void __launch_bounds__(
    (GroupedGemvPlan::max_consumers(kWide) + GroupedGemvPlan::kOtherWarps) * cuda::kWarpSize, 1)
    grouped_gemv(const __grid_constant__ ExpertParams p,
                 const __grid_constant__ GroupedGemvPlan plan) {
  extern __shared__ __align__(16) uint8_t shared[];
  const GroupedMemory memory(plan, shared);
  memory.pipeline.init_by_block(plan.consumers() * cuda::kWarpSize, plan.storing_threads());
  set_up_block(p, plan, shared);
  // After the gated product, the groups and the weights are there before x is.
  if (!p.follows_gate) cuda::pdl_wait();
  cuda::pdl_trigger();
  const Stretch stretch(p, plan, memory.groups);
  __syncthreads();
  const ExpertSource source{p, plan, stretch.is_shared};
  const int warp = ptx::uniform_warp_index();
  const int other = warp - plan.consumers();
  if (other >= 0 && other < plan.producers)
    return produce_steps(source, plan, stretch, shared, other);
  cuda::pdl_wait();
  if (other >= 0) {
    return store_steps<T, kWide, kNarrow>(source, plan, stretch, shared,
                                          blockDim.x - 1 - (threadIdx.x ^ 31));
  }

  // A loop around this would have what does not change in any format hold registers in all.
  with_format(source.weight().type, [&]<class Format>() {
    ExpertStages pipeline(plan, shared);
    GroupedConsumer<T> consumer{p, memory, plan.buffer_cells, memory.groups};
    int step = stretch.first_step;
    int left = stretch.count;
    const auto run_groups = [&]<int kXRows>(int min_rows) {
      using Mma = std::conditional_t<kXRows == 2, TwoRowMma<Format, T, kCompactShare<Format>>,
                                     WarpMma<Format, T, kXRows, kCompactShare<Format>>>;
#pragma unroll 1
      for (; left > 0 && ptx::uniform(consumer.group->rows) >= min_rows;
           ++consumer.group, step = 0) {
        const ExpertJob job{consumer.group->expert, step, min(plan.row_steps, step + left)};
        left -= job.end_step - step;
        multiply_steps<Format, T, Mma>(source, warp, pipeline, job, shared, consumer);
      }
    };
    run_groups.template operator()<kWide>(kNarrow + 1);
    run_groups.template operator()<kNarrow>(1);
  });
}

template <DType kDType, int kWide>
void launch_grouped_gemv(const ExpertParams& params, const Gpu& gpu, Stream stream) {
  const GroupedGemvPlan plan = plan_grouped_gemv(params, gpu);
  cuda::launch(grouped_gemv<cuda::TypeOf<kDType>, kWide, GroupedGemvPlan::narrow_rows(kWide)>,
               {.action = "a product with experts",
                .stream = stream,
                .blocks = plan.blocks,
                .threads = (plan.consumers() + GroupedGemvPlan::kOtherWarps) * cuda::kWarpSize,
                .shared_bytes = plan.shared_bytes,
                .pdl = gpu.pdl},
               params, plan);
}

}  // namespace opkiln::kernels::gguf
