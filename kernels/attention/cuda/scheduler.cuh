// The tile schedulers: how the blocks of a launch share out the work. `next` gives a block's tasks
// one by one, and then one with no rows. It is called together by the block's first kWarps warps.
//
// Keys are never divided if a query range is invalid: finish.cu could then merge into a row that it
// also sets to NaN.
#pragma once

#include "kernels/attention/cuda/cursor.cuh"
#include "kernels/attention/plan.h"
#include "kernels/cuda/ptx/warp.cuh"

namespace opkiln::kernels::attention {

// In shared memory.
template <int kWarps>
struct SchedulerStorage {
  BatchScan scans[kWarps];
  int claims[2];
};

// Narrows a task to some of its key tiles. If they are the first, it notes that the rest go to
// every `step`-th block after this one, `share` tiles to each.
template <int kKeys>
__device__ __forceinline__ void take_part(Task& task, const Pass& pass, Range tiles, int share,
                                          int step, bool records_merge) {
  const Range all = task.keys;
  task.keys = {all.begin + tiles.begin * kKeys, min(all.end, all.begin + tiles.end * kKeys)};
  task.slot = blockIdx.x + (tiles.begin == 0 ? pass.opening_slots : 0);
  if (tiles.begin == 0 && records_merge) {
    const int parts = 1 + ceil_div<uint32_t>(all.end - task.keys.end, share * kKeys);
    pass.merges[blockIdx.x] = {task.rows, parts, step};
  }
}

// Split-KV: the key tiles of all short sequences lie end to end, and each split takes an equal
// stretch. A split's blocks read the heads of the same pages at about the same time, which suits
// DRAM and lets L2 serve a group that is wider than one tile.
template <int kRows, int kKeys, int kWarps>
class DecodeScheduler {
 public:
  __device__ DecodeScheduler(const Params& p, const Plan& plan, SchedulerStorage<kWarps>& storage,
                             bool is_warm_up)
      : p_(p),
        plan_(plan),
        records_merge_(plan.decode.may_split && !is_warm_up && threadIdx.x == 0) {
    const BatchScan all = cursor_.scan(p, cost(), storage.scans);
    splits_ = plan.decode.may_split && all.has_valid_ranges;
    share_ = ceil_div<uint64_t>(all.cost, plan.kv_splits);
    place_ = int(blockIdx.x) / plan.blocks_per_split * share_;
    limit_ = min(place_ + share_, all.cost);
    cursor_.skip_to(p, storage.scans, place_);
    if (records_merge_) plan.decode.merges[blockIdx.x] = {};
  }

  __device__ const Pass& pass() const { return plan_.decode; }

  __device__ __forceinline__ Task next() {
    while (place_ < limit_) {
      const auto found = cursor_.seek(p_, cost(), place_);
      const Sequence sequence = sequence_at(p_, found.sequence);
      const int tiles = tiles_of(p_, sequence);
      const int64_t start = found.end - tiles - kStartCost;
      const Range mine{int(place_ - start), int(min<int64_t>(tiles, limit_ - start))};
      place_ = max(found.end, place_ + 1);
      if (mine.begin > 0 && (!splits_ || mine.begin >= tiles)) continue;

      const int head_tile = int(blockIdx.x) % plan_.blocks_per_split;
      Task task =
          whole_task(p_, sequence, head_tile % p_.kv_heads, head_tile / p_.kv_heads * kRows, kRows);
      if (splits_ && mine.size() < tiles) {
        const int share = min<int64_t>(share_, tiles);
        take_part<kKeys>(task, pass(), mine, share, plan_.blocks_per_split, records_merge_);
      }
      return task;
    }
    return {};
  }

 private:
  static constexpr int kStartCost = 1;  // the time that a task takes to get going, in tiles

  __device__ static int tiles_of(const Params& p, const Sequence& sequence) {
    return ceil_div<uint32_t>(needed_keys(p, sequence).size(), kKeys);
  }

  __device__ auto cost() const {
    return [this](const Sequence& sequence) {
      const bool is_mine = sequence.queries > 0 && sequence.queries <= plan_.short_queries;
      return is_mine ? tiles_of(p_, sequence) + kStartCost : 0;
    };
  }

  const Params& p_;
  const Plan& plan_;
  const bool records_merge_;
  Cursor<kWarps> cursor_;
  int64_t share_;
  int64_t place_;
  int64_t limit_;
  bool splits_;
};

// Blocks claim row tiles as they come free: sequence by sequence, so that its keys stay in L2, and
// the last rows first, since they see the most keys. If that would leave half of the blocks idle,
// each tile's keys are divided among several.
template <int kRows, int kKeys, int kWarps>
class PrefillScheduler {
 public:
  __device__ PrefillScheduler(const Params& p, const Plan& plan, SchedulerStorage<kWarps>& storage,
                              bool /*is_warm_up*/ = false)
      : p_(p), plan_(plan), storage_(storage) {
    const BatchScan all = cursor_.scan(p, cost(), storage.scans);
    // Only query ranges that overlap could add up to more.
    tasks_ = min<int64_t>(all.cost, kMaxCount / p.kv_heads) * p.kv_heads;
    const bool splits = plan.prefill.may_split && all.has_valid_ranges && tasks_ > 0;
    splits_ = splits ? max(1, plan.prefill.blocks / tasks_) : 1;
    tasks_ *= splits_;
    if (plan.prefill.may_split && threadIdx.x == 0) plan.prefill.merges[blockIdx.x] = {};
  }

  __device__ const Pass& pass() const { return plan_.prefill; }

  __device__ __forceinline__ Task next() {
    const int claimed = claim();
    if (claimed >= tasks_) return {};
    const int unit = claimed / splits_;
    const int place = unit / p_.kv_heads;
    const auto found = cursor_.seek(p_, cost(), place);
    Sequence sequence = sequence_at(p_, found.sequence);
    if (plan_.has_bad_page[found.sequence] != 0) sequence.invalidate();
    const int row_tile = found.end - 1 - place;
    Task task = whole_task(p_, sequence, unit % p_.kv_heads, row_tile * kRows, kRows);
    if (splits_ == 1) return task;

    const int tiles = ceil_div(task.keys.size(), kKeys);
    const int share = max(kMinPartKeys / kKeys, ceil_div(tiles, splits_));
    const int first = claimed % splits_ * share;
    if (first > 0 && first >= tiles) return {};
    if (share < tiles)
      take_part<kKeys>(task, pass(), {first, min(tiles, first + share)}, share, 1,
                       threadIdx.x == 0);
    return task;
  }

 private:
  static constexpr int kMinPartKeys = 512;  // a shorter part does not repay storing and merging

  __device__ auto cost() const {
    return [this](const Sequence& sequence) {
      return sequence.queries > plan_.short_queries ? ceil_div(sequence.queries * p_.group, kRows)
                                                    : 0;
    };
  }

  __device__ int claim() {
    if (claims_++ == 0) return blockIdx.x;
    if (tasks_ <= plan_.prefill.blocks) return tasks_;
    int& claimed = storage_.claims[claims_ % 2];
    if (threadIdx.x == 0) claimed = plan_.prefill.blocks + atomicAdd(plan_.tasks_claimed, 1);
    ptx::bar_sync(kWarps * cuda::kWarpSize);
    return claimed;
  }

  const Params& p_;
  const Plan& plan_;
  SchedulerStorage<kWarps>& storage_;
  Cursor<kWarps> cursor_;
  int tasks_;
  int splits_;
  int claims_ = 0;
};

}  // namespace opkiln::kernels::attention
