// FlashAttention's main loop, with its online softmax, for sm_80 and later: the kernel behind
// decode/split_kv.cu and prefill/mma.cu.
//
// A block takes tasks from its schedule. It keeps a task's queries in shared memory, and streams
// tiles of K and V in turn through a pipeline of asynchronous copies. In prefill the warps divide
// the rows. In decode there are only 16 rows, so they divide each tile's keys; a warp then reads
// only what it copied itself, and meets the others once, to merge their rows at the task's end.
// With heads of 512 a warp has no registers for a whole row, so several divide its columns.
#pragma once

#include "kernels/attention/cuda/epilogue.cuh"
#include "kernels/attention/cuda/float8_mma.cuh"
#include "kernels/attention/cuda/launchers.h"
#include "kernels/attention/cuda/mma.cuh"
#include "kernels/attention/cuda/scheduler.cuh"
#include "kernels/attention/softmax_merge.h"
#include "kernels/cuda/launch.cuh"

namespace opkiln::kernels::attention {

// Merges the other warps' rows into the first one's. `scratch` is shared memory that is free.
template <int kWarps, int kCount>
__device__ __forceinline__ void merge_warps(float (&acc)[kCount], Softmax& softmax, float unit,
                                            uint8_t* scratch) {
  const int warp = threadIdx.x / cuda::kWarpSize;
  const auto place = [&](int owner, int index) -> float4& {
    return reinterpret_cast<float4*>(
        scratch)[((owner - 1) * (kCount / 4 + 1) + index) * cuda::kWarpSize +
                 threadIdx.x % cuda::kWarpSize];
  };
  if (warp > 0) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      place(warp, i / 4) = {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
    place(warp, kCount / 4) = {softmax.row_max[0], softmax.row_max[1], softmax.row_sum[0],
                               softmax.row_sum[1]};
  }
  __syncthreads();
  if (warp > 0) return;

  if constexpr (kWarps > 1) {
    SoftmaxState others[2][kWarps - 1];
#pragma unroll
    for (int other = 1; other < kWarps; ++other) {
      const float4 state = place(other, kCount / 4);
      others[0][other - 1] = {state.x, state.z};
      others[1][other - 1] = {state.y, state.w};
    }
    const auto exp = [&](float x) { return ptx::ex2_approx_ftz(x * unit); };
    SoftmaxState upper{softmax.row_max[0], softmax.row_sum[0]};
    SoftmaxState lower{softmax.row_max[1], softmax.row_sum[1]};
    Softmax::Rescale{upper.raise(others[0], exp), lower.raise(others[1], exp)}.apply(acc);
#pragma unroll
    for (int other = 1; other < kWarps; ++other) {
      const float of_upper = upper.add(others[0][other - 1], exp);
      const float of_lower = lower.add(others[1][other - 1], exp);
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        const float4 more = place(other, i / 4);
        acc[i] = fmaf(more.x, of_upper, acc[i]);
        acc[i + 1] = fmaf(more.y, of_upper, acc[i + 1]);
        acc[i + 2] = fmaf(more.z, of_lower, acc[i + 2]);
        acc[i + 3] = fmaf(more.w, of_lower, acc[i + 3]);
      }
    }
    softmax = {{upper.row_max, lower.row_max}, {upper.row_sum, lower.row_sum}};
  }
}

// `policy` is L2's for the keys and values, if they have one.
template <class T, int kDim, class Shape, bool kIsFloat8>
__device__ __forceinline__ void run_task(const Params& p, const Pass& pass, Task task,
                                         bool is_aligned, uint8_t* shared, auto... policy) {
  constexpr Tiling kTiling = Shape::kTiling;
  constexpr bool kSharesRows = kTiling.warps_share_rows;
  constexpr int kWarps = kTiling.warps / kTiling.column_warps;  // for the same columns
  constexpr int kBands = kSharesRows ? 1 : kTiling.rows / kWarps / 16;
  constexpr int kKeys = kSharesRows ? kTiling.keys / kWarps : kTiling.keys;
  constexpr int kColumns = kDim / kTiling.column_warps;
  constexpr bool kOwnsKeys = kSharesRows && kTiling.column_warps == 1;
  constexpr bool kStaysPacked = kTiling.keeps_float8;
  constexpr int kEntryBytes = kTiling.entry_bytes();
  constexpr int kAhead = kTiling.entries - 1;
  using Mma =
      std::conditional_t<kStaysPacked, Float8Mma<T, kDim, kTiling.keys, kKeys>,
                         WarpMma<T, kDim, kTiling.rows, kTiling.keys, kBands, kKeys, kColumns>>;

  const int warp = threadIdx.x / cuda::kWarpSize / kTiling.column_warps;
  const int first_row = kSharesRows ? 0 : warp * 16 * kBands;
  const int first_key = kSharesRows ? warp * kKeys : 0;
  const int first_column = threadIdx.x / cuda::kWarpSize % kTiling.column_warps * kColumns;
  uint8_t* const pipeline = shared + kTiling.query_bytes();

  // Entries of even number are keys. The one that has just been read is refilled with the next.
  KeyLoader<std::conditional_t<kStaysPacked, uint8_t, T>, kDim, kTiling.keys, kTiling.warps,
            kIsFloat8>
      loader(p, task, is_aligned);
  bool owes_values = false;
  int slot = 0;
  const auto load_entry = [&](int number) {
    uint8_t* tile = pipeline + slot * kEntryBytes;
    if (number % 2 == 0) {
      owes_values = loader.has_more();
      if (owes_values) loader.load_keys(tile, policy...);
    } else if (owes_values) {
      loader.load_values(tile, policy...);
    }
    ptx::cp_async_commit_group();
    slot = slot == kAhead ? 0 : slot + 1;
  };
  const auto await_entry = [&](int number, bool includes_queries) {
    ptx::cp_async_wait_group<kAhead - 1>();
    loader.finish(pipeline + (slot == kAhead ? 0 : slot + 1) * kEntryBytes);
    kOwnsKeys && !includes_queries ? __syncwarp() : __syncthreads();
    load_entry(number + kAhead);
    return pipeline + slot * kEntryBytes;
  };
  load_queries<T, kDim, kTiling.rows, kTiling.warps>(shared, p, task.rows);
#pragma unroll
  for (int number = 0; number < kAhead; ++number) load_entry(number);

  const Scoring scoring(p, scale_of<kIsFloat8>(p.k, task));
  Mma mma;
  if constexpr (kStaysPacked) {
    ptx::cp_async_wait_group<kAhead - 1>();
    __syncthreads();
    mma.take_queries(shared);
  }
  Softmax softmax[kBands];
  typename Mma::Accumulators acc = {};
  // The tiles that start here need neither a mask nor a scale in this warp.
  const Range plain{
      ptx::uniform(task.keys_of(p, first_row + 16 * kBands - 1).begin - first_key),
      ptx::uniform(scoring.defers() ? task.keys_of(p, first_row).end - first_key - kKeys + 1 : 0)};

  const bool has_rows = ptx::uniform(first_row < task.rows.count);
  for (int key = task.keys.begin; key < task.keys.end; key += kTiling.keys) {
    typename Mma::Scores scores = {};
    const uint8_t* k = await_entry(0, key == task.keys.begin);
    if (has_rows) {
      mma.add_scores(scores, shared, first_row, k, first_key);
      if (key < plain.begin || key >= plain.end) {
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          scoring.apply(scores[band]);
          Mask(p, task, first_row + 16 * band).apply(scores[band], key + first_key);
        }
      }
      Softmax::Rescale rescales[kBands];
      Softmax::update<kBands>(softmax, scores, scoring.unit(), rescales);
#pragma unroll
      for (int band = 0; band < kBands; ++band) rescales[band].apply(acc[band]);
    }
    const uint8_t* v = await_entry(1, false) + first_column * sizeof(T) * kTiling.keys;
    if (has_rows) mma.add_values(acc, scores, v, first_key);
  }
  ptx::cp_async_wait_group<0>();
  task.is_bad |= __syncthreads_or(loader.met_bad_page()) != 0;

  if constexpr (kOwnsKeys) merge_warps<kTiling.warps>(acc[0], softmax[0], scoring.unit(), pipeline);
  if (has_rows && (!kSharesRows || warp == 0)) {
    if constexpr (kStaysPacked) Mma::put_in_order(acc[0]);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      store_result<T, kIsFloat8>(p, pass, task, first_row + 16 * band, first_column, acc[band],
                                 softmax[band]);
    }
  }
  if constexpr (kSharesRows) __syncthreads();
}

// `Shape` has a kTiling, a Schedule and kMinBlocks, which limits the registers.
template <class T, int kDim, class Shape, bool kIsFloat8>
__global__ void __launch_bounds__(Shape::kTiling.warps* cuda::kWarpSize, Shape::kMinBlocks)
    attention_mma(const __grid_constant__ Params p, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(cuda::kSmemTileAlignment) uint8_t shared[];
  constexpr Tiling kTiling = Shape::kTiling;
  auto& storage =
      *reinterpret_cast<SchedulerStorage<kTiling.warps>*>(shared + kTiling.tile_bytes());
  cuda::pdl_trigger();

  // A decode block that PDL starts early warms up: it works out its first task from lengths and
  // pages that the previous kernel may still be writing, and only prefetches. That keeps memory
  // busy between the kernels. It is the same code both times, so that its instructions are fetched
  // early too.
#pragma unroll 1
  for (bool is_warm_up = kTiling.warps_share_rows && plan.pdl;; is_warm_up = false) {
    if (!is_warm_up) cuda::pdl_wait();
    typename Shape::Scheduler scheduler(p, plan, storage, is_warm_up);
    for (;;) {
      const Task task = scheduler.next();
      if (is_warm_up) {
        prefetch_keys<T>(p, task);
        __syncthreads();
        break;
      }
      if (task.rows.count == 0) return;
      if constexpr (kTiling.warps_share_rows) {
        run_task<T, kDim, Shape, kIsFloat8>(p, scheduler.pass(), task, plan.is_aligned, shared,
                                            ptx::createpolicy(plan.reads_keys_once));
      } else {
        run_task<T, kDim, Shape, kIsFloat8>(p, scheduler.pass(), task, plan.is_aligned, shared);
      }
    }
  }
}

template <template <int kElementBytes, int kDim, bool kIsFloat8> class ShapeFor>
void launch_mainloop(const Params& p, const Plan& plan, const Pass& pass, Stream stream) {
  cuda::Floats::dispatch(p.dtype, [&]<class T>() {
    dispatch_dim(plan, [&]<int kDim>() {
      using Shape = ShapeFor<sizeof(T), kDim, false>;
      static_assert(Shape::kTiling.shared_bytes() <= kPortableSharedBytes);
      cuda::launch(p.k.is_float8 ? attention_mma<T, kDim, ShapeFor<sizeof(T), kDim, true>, true>
                                 : attention_mma<T, kDim, Shape, false>,
                   {.action = "flash_attention_paged",
                    .stream = stream,
                    .blocks = pass.blocks,
                    .threads = Shape::kTiling.warps * cuda::kWarpSize,
                    .shared_bytes = pass.shared_bytes,
                    .pdl = plan.pdl},
                   p, plan);
    });
  });
}

}  // namespace opkiln::kernels::attention
