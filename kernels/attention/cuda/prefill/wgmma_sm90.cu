// Prefill on wgmma, warp-specialized as in FlashAttention-3, for 16-bit values in aligned caches.
//
// The producer warpgroup takes tasks and copies their queries, keys and values. It uses cp.async,
// since TMA could neither follow pages of any size nor leave out unused slots. Each of the other
// two warpgroups has 64 rows. It starts one tile's scores together with the last tile's values, and
// works on the softmax while those run. The two take turns to start their products (ping-pong), so
// that the tensor cores serve one while the other is in its softmax. Left to drift, they are up to
// 7% slower. With heads of 512 they have the same rows, and half of the columns of V each.

#include "kernels/attention/cuda/epilogue.cuh"
#include "kernels/attention/cuda/launchers.h"
#include "kernels/attention/cuda/loader.cuh"
#include "kernels/attention/cuda/scheduler.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pipeline.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"

namespace opkiln::kernels::attention {
namespace {

constexpr int kProducers = ptx::kWarpgroupSize;
constexpr int kProducerWarps = kProducers / cuda::kWarpSize;
constexpr int kConsumers = 2 * ptx::kWarpgroupSize;

template <int kDim>
struct Shared {
  static constexpr Tiling kTiling = wgmma_tiling(kDim);
  static constexpr int kRows = kTiling.rows;
  static constexpr int kKeys = kTiling.keys;
  using QueryPipeline = cuda::Pipeline<kTiling.query_buffers>;
  using EntryPipeline = cuda::Pipeline<kTiling.entries>;

  uint8_t queries[kTiling.query_buffers][kTiling.query_bytes()];
  uint8_t entries[kTiling.entries][kTiling.entry_bytes()];  // of K and V in turn
  Task tasks[kTiling.query_buffers];
  QueryPipeline query_pipeline;
  EntryPipeline entry_pipeline;
  SchedulerStorage<kProducerWarps> storage;
};

template <class T, int kDim, bool kIsFloat8>
__device__ __forceinline__ void produce(const Params& p, const Plan& plan, Shared<kDim>& shared) {
  using Tiles = Shared<kDim>;
  PrefillScheduler<Tiles::kRows, Tiles::kKeys, kProducerWarps> scheduler(p, plan, shared.storage);
  typename Tiles::EntryPipeline::State entry;
  using Loader = KeyLoader<T, kDim, Tiles::kKeys, kProducerWarps, kIsFloat8>;
  // A float8 entry is handed on one entry later, once it has landed and been widened.
  int landing = -1;
  const auto hand_on_float8 = [&](int next) {
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<1>();
    if (landing >= 0) {
      Loader::finish(shared.entries[landing]);
      ptx::fence_proxy_async();
      shared.entry_pipeline.full[landing].arrive();
    }
    landing = next;
  };
  const auto fill_entry = [&](auto load) {
    shared.entry_pipeline.producer_acquire(entry);
    load(shared.entries[entry.stage]);
    kIsFloat8 ? hand_on_float8(entry.stage)
              : shared.entry_pipeline.full[entry.stage].cp_async_arrive();
    entry.advance();
  };

  for (typename Tiles::QueryPipeline::State state;; state.advance()) {
    const Task task = scheduler.next();
    Loader loader(p, task, true);
    ptx::Mbarrier& full = shared.query_pipeline.full[state.stage];
    shared.query_pipeline.producer_acquire(state);
    if (threadIdx.x == 0) {
      shared.tasks[state.stage] = task;
      full.arrive();
    }
    if (task.rows.count > 0) {
      load_queries<T, kDim, Tiles::kRows, kProducerWarps>(shared.queries[state.stage], p,
                                                          task.rows);
    }
    full.cp_async_arrive();
    if (task.rows.count == 0) break;

    while (loader.has_more()) {
      fill_entry([&](uint8_t* tile) { loader.load_keys(tile); });
      fill_entry([&](uint8_t* tile) { loader.load_values(tile); });
    }
    if (kIsFloat8) hand_on_float8(-1);
  }
  ptx::cp_async_commit_group();
  ptx::cp_async_wait_group<0>();
}

// One consumer warpgroup.
template <class T, int kDim, bool kIsFloat8>
class Consumer {
 public:
  __device__ Consumer(const Params& p, Shared<kDim>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {
    values_state_.advance();
    if (warpgroup() == 1) pass_turn();
  }

  __device__ __forceinline__ void run(const Pass& pass) {
    for (typename Tiles::QueryPipeline::State state;; state.advance()) {
      shared_.query_pipeline.consumer_wait(state);
      const Task task = shared_.tasks[state.stage];
      if (ptx::uniform(task.rows.count) == 0) break;
      Accumulators acc = {};
      Softmax softmax;
      add_keys(acc, softmax, task, shared_.queries[state.stage]);
      const Task done = shared_.tasks[state.stage];  // Read again, so as not to hold registers.
      shared_.query_pipeline.consumer_release(state);
      store_result<T, kIsFloat8>(p_, pass, done, first_row(), first_column(), acc.values, softmax);
    }
    if (warpgroup() == 0) take_turn();
  }

 private:
  using Tiles = Shared<kDim>;
  using State = typename Tiles::EntryPipeline::State;
  static constexpr int kKeys = Tiles::kKeys;
  static constexpr bool kSharesRows = Tiles::kTiling.column_warps > 1;
  using Scores = ptx::AccumulatorsOf<kKeys>;
  using Accumulators = ptx::AccumulatorsOf<kDim / Tiles::kTiling.column_warps>;
  using Weights = uint32_t[kKeys / 16][4];

  __device__ __forceinline__ void add_keys(Accumulators& acc, Softmax& softmax, const Task& task,
                                           const uint8_t* queries) {
    const Range keys{ptx::uniform(task.keys.begin), ptx::uniform(task.keys.end)};
    if (keys.size() <= 0) return;
    const Scoring scoring(p_, scale_of<kIsFloat8>(p_.k, task));
    const Mask mask(p_, task, first_row());
    Scores scores;
    Weights weights;
    const auto weigh = [&](int key) {
      release(keys_state_);
      scoring.apply(scores.values);
      mask.apply(scores.values, key);
      return softmax.update(scores.values, scoring.unit());
    };
    const auto narrow = [&] {
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) pack_probabilities<T>(weights[i], scores.values + 8 * i);
    };

    await(keys_state_);
    start_scores(scores, queries);
    ptx::wgmma_wait_group<0>(scores);
    weigh(keys.begin);
    narrow();
    shared_.entry_pipeline.consumer_wait(values_state_);
    for (int key = keys.begin + kKeys; key < keys.end; key += kKeys) {
      await(keys_state_);
      take_turn();
      start_scores(scores, queries);
      start_values(acc, weights);
      pass_turn();
      ptx::wgmma_wait_group<1>(scores);
      const Softmax::Rescale rescale = weigh(key);
      // Waiting here also keeps the compiler from moving the exponentials behind the next line.
      ptx::fence_registers(scores);
      shared_.entry_pipeline.consumer_wait(after(values_state_));
      ptx::wgmma_wait_group<0>(acc, scores);
      release(values_state_);
      rescale.apply(acc.values);
      narrow();
    }
    ptx::fence_proxy_async();
    start_values(acc, weights);
    ptx::wgmma_wait_group<0>(acc);
    release(values_state_);
  }

  __device__ __forceinline__ void start_scores(Scores& scores, const uint8_t* queries) {
    const auto q = ptx::SmemDescriptor::smem_tile(
        queries + (kSharesRows ? 0 : warpgroup()) * Scores::kRows * cuda::kSmemTileRowBytes);
    const auto k = ptx::SmemDescriptor::smem_tile(shared_.entries[keys_state_.stage]);
    ptx::wgmma_fence(scores);
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      ptx::wgmma<T>(scores, q.descriptor(place_in_tile<Tiles::kRows>(0, 2 * step)),
                    k.descriptor(place_in_tile<kKeys>(0, 2 * step)), step > 0);
    }
    ptx::wgmma_commit_group();
  }

  __device__ __forceinline__ void start_values(Accumulators& acc, Weights& weights) {
    const auto v = ptx::SmemDescriptor::transposed_smem_tiles(
        shared_.entries[values_state_.stage] + first_column() * sizeof(T) * kKeys,
        kKeys * cuda::kSmemTileRowBytes);
    ptx::wgmma_fence(acc, weights);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      ptx::wgmma<T, true>(acc, weights[step], v.descriptor(16 * step * cuda::kSmemTileRowBytes));
    }
    ptx::wgmma_commit_group();
  }

  __device__ void await(State state) {
    shared_.entry_pipeline.consumer_wait(state);
    ptx::fence_proxy_async();
  }

  __device__ static State after(State state) {
    state.advance();
    state.advance();
    return state;
  }

  __device__ void release(State& state) {
    shared_.entry_pipeline.consumer_release(state);
    state = after(state);
  }

  __device__ int warpgroup() const { return warp_ / 4; }
  __device__ int first_row() const { return 16 * (kSharesRows ? warp_ % 4 : warp_); }
  __device__ int first_column() const {
    return kSharesRows ? warpgroup() * Accumulators::kColumns : 0;
  }
  // Barrier 1 belongs to the schedule.
  __device__ void take_turn() { ptx::bar_sync(kConsumers, 2 + warpgroup()); }
  __device__ void pass_turn() { ptx::bar_arrive(kConsumers, 3 - warpgroup()); }

  const Params& p_;
  Tiles& shared_;
  const int warp_;
  State keys_state_;
  State values_state_;
};

template <class T, int kDim, bool kIsFloat8>
__global__ void __launch_bounds__(kProducers + kConsumers, 1)
    prefill_wgmma(const __grid_constant__ Params p, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(cuda::kSmemTileAlignment) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);
  cuda::pdl_trigger();
  shared.query_pipeline.init_by_block(kProducers + 1, kConsumers);
  shared.entry_pipeline.init_by_block(kProducers, kConsumers);
  __syncthreads();
  cuda::pdl_wait();

  const int warp = ptx::uniform_warp_index();
  if (warp < kProducerWarps) {
    ptx::setmaxnreg_dec<56>();
    produce<T, kDim, kIsFloat8>(p, plan, shared);
  } else {
    ptx::setmaxnreg_inc<224>();
    Consumer<T, kDim, kIsFloat8>(p, shared, warp - kProducerWarps).run(plan.prefill);
  }
}

}  // namespace

void launch_wgmma_prefill(const Params& p, const Plan& plan, Stream stream) {
  cuda::Floats::dispatch_16_bit(p.dtype, [&]<class T>() {
    dispatch_dim(plan, [&]<int kDim>() {
      static_assert(sizeof(Shared<kDim>) <= wgmma_tiling(kDim).shared_bytes());
      cuda::launch(p.k.is_float8 ? prefill_wgmma<T, kDim, true> : prefill_wgmma<T, kDim, false>,
                   {.action = "flash_attention_paged",
                    .stream = stream,
                    .blocks = plan.prefill.blocks,
                    .threads = kProducers + kConsumers,
                    .shared_bytes = sizeof(Shared<kDim>),
                    .pdl = true},
                   p, plan);
    });
  });
}

}  // namespace opkiln::kernels::attention
