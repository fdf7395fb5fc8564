// How the blocks of a launch share out the work. `next` gives a block's tasks one by one, and then
// one with no rows. It is called together by the block's first kWarps warps.
//
// Keys are never divided if a claim is unsound: finish.cu could then merge into a row that it also
// sets to NaN.
#pragma once

#include "kernels/attention/cuda/cursor.cuh"
#include "kernels/attention/plan.h"
#include "kernels/cuda/ptx/warp.cuh"

namespace opkiln::kernels::attention {

// In shared memory.
template <int kWarps>
struct Mailbox {
  Survey surveys[kWarps];
  int claims[2];
};

// Narrows a task to some of its key tiles. If they are the first, it notes that the rest go to
// every `step`-th block after this one, `share` tiles to each.
template <int kKeys>
__device__ __forceinline__ void take_part(Task& task, const Pass& pass, Range tiles, int share,
                                          int step, bool takes_notes) {
  const Range all = task.keys;
  task.keys = {all.begin + tiles.begin * kKeys, lesser(all.end, all.begin + tiles.end * kKeys)};
  task.slot = blockIdx.x + (tiles.begin == 0 ? pass.opening_slots : 0);
  if (tiles.begin == 0 && takes_notes) {
    const int parts = 1 + ceil_div<uint32_t>(all.end - task.keys.end, share * kKeys);
    pass.merges[blockIdx.x] = {task.rows, parts, step};
  }
}

// The key tiles of all short sequences lie end to end, and each team of blocks takes an equal
// stretch. A team's blocks read the heads of the same pages at about the same time, which suits
// DRAM and lets L2 serve a group that is wider than one tile.
template <int kRows, int kKeys, int kWarps>
class DecodeSchedule {
 public:
  __device__ DecodeSchedule(const Params& p, const Plan& plan, Mailbox<kWarps>& mailbox,
                            bool is_rehearsal)
      : p_(p),
        plan_(plan),
        takes_notes_(plan.decode.may_split && !is_rehearsal && threadIdx.x == 0) {
    const Survey all = cursor_.survey(p, cost(), mailbox.surveys);
    splits_ = plan.decode.may_split && all.has_sound_claims;
    share_ = ceil_div<uint64_t>(all.cost, plan.teams);
    place_ = int(blockIdx.x) / plan.team_size * share_;
    limit_ = lesser(place_ + share_, all.cost);
    cursor_.skip_to(p, mailbox.surveys, place_);
    if (takes_notes_) plan.decode.merges[blockIdx.x] = {};
  }

  __device__ const Pass& pass() const { return plan_.decode; }

  __device__ __forceinline__ Task next() {
    while (place_ < limit_) {
      const auto found = cursor_.seek(p_, cost(), place_);
      const Sequence sequence = sequence_at(p_, found.sequence);
      const int tiles = tiles_of(p_, sequence);
      const int64_t start = found.end - tiles - kStartCost;
      const Range mine{int(place_ - start), int(lesser<int64_t>(tiles, limit_ - start))};
      place_ = greater(found.end, place_ + 1);
      if (mine.begin > 0 && (!splits_ || mine.begin >= tiles)) continue;

      const int member = int(blockIdx.x) % plan_.team_size;
      Task task =
          whole_task(p_, sequence, member % p_.kv_heads, member / p_.kv_heads * kRows, kRows);
      if (splits_ && mine.size() < tiles) {
        const int share = lesser<int64_t>(share_, tiles);
        take_part<kKeys>(task, pass(), mine, share, plan_.team_size, takes_notes_);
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
  const bool takes_notes_;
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
class PrefillSchedule {
 public:
  __device__ PrefillSchedule(const Params& p, const Plan& plan, Mailbox<kWarps>& mailbox,
                             bool /*is_rehearsal*/ = false)
      : p_(p), plan_(plan), mailbox_(mailbox) {
    const Survey all = cursor_.survey(p, cost(), mailbox.surveys);
    // Only claims that overlap could add up to more.
    tasks_ = lesser<int64_t>(all.cost, kMostCount / p.kv_heads) * p.kv_heads;
    const bool splits = plan.prefill.may_split && all.has_sound_claims && tasks_ > 0;
    splits_ = splits ? greater(1, plan.prefill.blocks / tasks_) : 1;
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
    if (plan_.has_bad_page[found.sequence] != 0) sequence.condemn();
    const int row_tile = found.end - 1 - place;
    Task task = whole_task(p_, sequence, unit % p_.kv_heads, row_tile * kRows, kRows);
    if (splits_ == 1) return task;

    const int tiles = ceil_div(task.keys.size(), kKeys);
    const int share = greater(kLeastPartKeys / kKeys, ceil_div(tiles, splits_));
    const int first = claimed % splits_ * share;
    if (first > 0 && first >= tiles) return {};
    if (share < tiles)
      take_part<kKeys>(task, pass(), {first, lesser(tiles, first + share)}, share, 1,
                       threadIdx.x == 0);
    return task;
  }

 private:
  static constexpr int kLeastPartKeys = 512;  // a shorter part does not repay storing and merging

  __device__ auto cost() const {
    return [this](const Sequence& sequence) {
      return sequence.queries > plan_.short_queries ? ceil_div(sequence.queries * p_.group, kRows)
                                                    : 0;
    };
  }

  __device__ int claim() {
    if (claims_++ == 0) return blockIdx.x;
    if (tasks_ <= plan_.prefill.blocks) return tasks_;
    int& letter = mailbox_.claims[claims_ % 2];
    if (threadIdx.x == 0) letter = plan_.prefill.blocks + atomicAdd(plan_.tasks_claimed, 1);
    ptx::sync_threads(kWarps * cuda::kWarpSize);
    return letter;
  }

  const Params& p_;
  const Plan& plan_;
  Mailbox<kWarps>& mailbox_;
  Cursor<kWarps> cursor_;
  int tasks_;
  int splits_;
  int claims_ = 0;
};

}  // namespace opkiln::kernels::attention
