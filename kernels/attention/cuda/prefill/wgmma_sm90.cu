// Prefill on Hopper, for 16-bit values in aligned caches.
//
// The first warpgroup claims tasks and copies their queries, keys and values. It uses plain
// asynchronous copies, since the copy engine could neither follow pages of any size nor leave out
// unused slots. Each of the other two warpgroups has 64 rows. It starts one tile's scores together
// with the last tile's values, and works on the softmax while those run. The two take turns to
// start their products, so that the tensor cores serve one while the other is in its softmax.

#include "kernels/attention/cuda/launchers.h"
#include "kernels/attention/cuda/loader.cuh"
#include "kernels/attention/cuda/epilogue.cuh"
#include "kernels/attention/cuda/scheduler.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/pipeline.cuh"

namespace opkiln::kernels::attention {
namespace {

constexpr int kCopiers = ptx::kWarpgroupSize;
constexpr int kCopyingWarps = kCopiers / cuda::kWarpSize;
constexpr int kMultipliers = 2 * ptx::kWarpgroupSize;

template <int kDim>
struct Shared {
  static constexpr Tiling kTiling = wgmma_tiling(kDim);
  static constexpr int kRows = kTiling.rows;
  static constexpr int kKeys = kTiling.keys;
  using QueryRing = cuda::Ring<kTiling.query_buffers>;
  using EntryRing = cuda::Ring<kTiling.entries>;

  uint8_t queries[kTiling.query_buffers][kTiling.query_bytes()];
  uint8_t entries[kTiling.entries][kTiling.entry_bytes()];  // of K and V in turn
  Task tasks[kTiling.query_buffers];
  QueryRing query_ring;
  EntryRing entry_ring;
  Mailbox<kCopyingWarps> mailbox;
};

template <class T, int kDim>
__device__ __forceinline__ void copy_tasks(const Params& p, const Plan& plan,
                                           Shared<kDim>& shared) {
  using Tiles = Shared<kDim>;
  PrefillSchedule<Tiles::kRows, Tiles::kKeys, kCopyingWarps> schedule(p, plan, shared.mailbox);
  typename Tiles::EntryRing::Turn entry;
  const auto fill_entry = [&](auto load) {
    shared.entry_ring.await_empty(entry);
    load(shared.entries[entry.slot]);
    shared.entry_ring.filled[entry.slot].arrive_after_copies();
    entry.advance();
  };

  for (typename Tiles::QueryRing::Turn turn;; turn.advance()) {
    const Task task = schedule.next();
    KeyLoader<T, kDim, Tiles::kKeys, kCopyingWarps> loader(p, task, true);
    ptx::Barrier& filled = shared.query_ring.filled[turn.slot];
    shared.query_ring.await_empty(turn);
    if (threadIdx.x == 0) {
      shared.tasks[turn.slot] = task;
      filled.arrive();
    }
    if (task.rows.count > 0) {
      load_queries<T, kDim, Tiles::kRows, kCopyingWarps>(shared.queries[turn.slot], p, task.rows);
    }
    filled.arrive_after_copies();
    if (task.rows.count == 0) break;

    while (loader.has_more()) {
      fill_entry([&](uint8_t* tile) { loader.load_keys(tile); });
      fill_entry([&](uint8_t* tile) { loader.load_values(tile); });
    }
  }
  ptx::commit_copies();
  ptx::await_copies<0>();
}

// One multiplying warpgroup.
template <class T, int kDim>
class Multiplier {
 public:
  __device__ Multiplier(const Params& p, Shared<kDim>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {
    values_turn_.advance();
    if (team() == 1) pass_turn();
  }

  __device__ __forceinline__ void run(const Pass& pass) {
    for (typename Tiles::QueryRing::Turn turn;; turn.advance()) {
      shared_.query_ring.await_full(turn);
      const Task task = shared_.tasks[turn.slot];
      if (ptx::uniform(task.rows.count) == 0) break;
      Sums sums = {};
      Softmax softmax;
      add_keys(sums, softmax, task, shared_.queries[turn.slot]);
      const Task done = shared_.tasks[turn.slot];  // Read again, so as not to hold registers.
      shared_.query_ring.release(turn);
      store_result<T>(p_, pass, done, 16 * warp_, sums.values, softmax);
    }
    if (team() == 0) take_turn();
  }

 private:
  using Tiles = Shared<kDim>;
  using Turn = typename Tiles::EntryRing::Turn;
  static constexpr int kKeys = Tiles::kKeys;
  using Scores = ptx::FragmentOf<kKeys>;
  using Sums = ptx::FragmentOf<kDim>;
  using Weights = uint32_t[kKeys / 16][4];

  __device__ __forceinline__ void add_keys(Sums& sums, Softmax& softmax, const Task& task,
                                           const uint8_t* queries) {
    const Range keys{ptx::uniform(task.keys.begin), ptx::uniform(task.keys.end)};
    if (keys.size() <= 0) return;
    const Scoring scoring(p_);
    const Mask mask(p_, task, 16 * warp_);
    Scores scores;
    Weights weights;
    const auto weigh = [&](int key) {
      release(keys_turn_);
      scoring.apply(scores.values);
      mask.apply(scores.values, key);
      return softmax.absorb(scores.values, scoring.unit());
    };
    const auto narrow = [&] {
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) narrow_weights<T>(weights[i], scores.values + 8 * i);
    };

    await(keys_turn_);
    start_scores(scores, queries);
    ptx::wgmma_await<0>(scores);
    weigh(keys.begin);
    narrow();
    shared_.entry_ring.await_full(values_turn_);
    for (int key = keys.begin + kKeys; key < keys.end; key += kKeys) {
      await(keys_turn_);
      take_turn();
      start_scores(scores, queries);
      start_values(sums, weights);
      pass_turn();
      ptx::wgmma_await<1>(scores);
      const Softmax::Decay decay = weigh(key);
      // Waiting here also keeps the compiler from moving the exponentials behind the next line.
      ptx::pin(scores);
      shared_.entry_ring.await_full(after(values_turn_));
      ptx::wgmma_await<0>(sums, scores);
      release(values_turn_);
      decay.apply(sums.values);
      narrow();
    }
    ptx::fence_for_async_reads();
    start_values(sums, weights);
    ptx::wgmma_await<0>(sums);
    release(values_turn_);
  }

  __device__ __forceinline__ void start_scores(Scores& scores, const uint8_t* queries) {
    const auto q = ptx::Operand::slab(queries + team() * Scores::kRows * cuda::kSlabRowBytes);
    const auto k = ptx::Operand::slab(shared_.entries[keys_turn_.slot]);
    ptx::wgmma_begin(scores);
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      ptx::wgmma<T>(scores, q.descriptor(place_in_tile<Tiles::kRows>(0, 2 * step)),
                    k.descriptor(place_in_tile<kKeys>(0, 2 * step)), step > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void start_values(Sums& sums, Weights& weights) {
    const auto v = ptx::Operand::transposed_slabs(shared_.entries[values_turn_.slot],
                                                  kKeys * cuda::kSlabRowBytes);
    ptx::wgmma_begin(sums, weights);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      ptx::wgmma<T, true>(sums, weights[step], v.descriptor(16 * step * cuda::kSlabRowBytes));
    }
    ptx::wgmma_commit();
  }

  __device__ void await(Turn turn) {
    shared_.entry_ring.await_full(turn);
    ptx::fence_for_async_reads();
  }

  __device__ static Turn after(Turn turn) {
    turn.advance();
    turn.advance();
    return turn;
  }

  __device__ void release(Turn& turn) {
    shared_.entry_ring.release(turn);
    turn = after(turn);
  }

  __device__ int team() const { return warp_ / 4; }
  // Barrier 1 belongs to the schedule.
  __device__ void take_turn() { ptx::sync_threads(kMultipliers, 2 + team()); }
  __device__ void pass_turn() { ptx::arrive_at_barrier(kMultipliers, 3 - team()); }

  const Params& p_;
  Tiles& shared_;
  const int warp_;
  Turn keys_turn_;
  Turn values_turn_;
};

template <class T, int kDim>
__global__ void __launch_bounds__(kCopiers + kMultipliers, 1)
    attend_with_wgmma(const __grid_constant__ Params p, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(cuda::kSlabAlignment) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);
  cuda::release_next_kernel();
  if (threadIdx.x == 0) {
    shared.query_ring.init(kCopiers + 1, kMultipliers / cuda::kWarpSize);
    shared.entry_ring.init(kCopiers, kMultipliers / cuda::kWarpSize);
  }
  __syncthreads();
  cuda::await_previous_kernel();

  const int warp = ptx::uniform_warp_index();
  if (warp < kCopyingWarps) {
    ptx::shrink_registers<56>();
    copy_tasks<T>(p, plan, shared);
  } else {
    ptx::grow_registers<224>();
    Multiplier<T, kDim>(p, shared, warp - kCopyingWarps).run(plan.prefill);
  }
}

}  // namespace

void launch_wgmma_prefill(const Params& p, const Plan& plan, Stream stream) {
  cuda::Floats::dispatch_16_bit(p.dtype, [&]<class T>() {
    dispatch_dim(plan, [&]<int kDim>() {
      static_assert(sizeof(Shared<kDim>) <= wgmma_tiling(kDim).shared_bytes());
      cuda::launch(attend_with_wgmma<T, kDim>,
                   {.action = "flash_attention_paged",
                    .stream = stream,
                    .blocks = plan.prefill.blocks,
                    .threads = kCopiers + kMultipliers,
                    .shared_bytes = sizeof(Shared<kDim>),
                    .starts_early = true},
                   p, plan);
    });
  });
}

}  // namespace opkiln::kernels::attention
