// Sorts a shortlist within one block, and adds up its masses.
//
// A rank's place is the number of higher ranks. In a short list they are simply counted. A longer
// one is first dealt into buckets of a few ranks each, and counts only within a bucket. That beats
// CUB's merge sort on these lists, though ties at several scores crowd buckets and slow it down.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/cuda/types.cuh"
#include "kernels/sampling/search.h"

namespace opkiln::kernels::sampling {

struct SortArea {
  alignas(16) Rank first[kShortlistCapacity];
  Rank second[kShortlistCapacity];
};

template <int kThreads>
class ShortlistSort {
  using CountScan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using MassScan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  // A list has up to two parts, one for each window, which may lie far apart.
  static constexpr int kBuckets = kShortlistCapacity;

 public:
  struct Scratch {
    alignas(16) int starts[kBuckets + 1];
    uint32_t highest_key[2];
    uint32_t lowest_key[2];
    typename CountScan::TempStorage count_scan;
    typename MassScan::TempStorage mass_scan;
  };

  // A block barrier must come before `run`.
  __device__ static void prepare(Scratch& scratch) {
    for (int i = threadIdx.x; i < kBuckets; i += kThreads) scratch.starts[i] = 0;
    if (threadIdx.x < 2) {
      scratch.highest_key[threadIdx.x] = 0;
      scratch.lowest_key[threadIdx.x] = UINT32_MAX;
    }
  }

  // The ranks come in area.first. Those below `split` are the second part.
  template <class Measure>
  __device__ static Shortlist run(SortArea& area, Scratch& scratch, int size, Rank split,
                                  Measure mass) {
    // Each size of list has code of its own, since even an idle item costs its instructions.
    if (size <= kLongestCounted) {
      if (4 * size <= kThreads) {
        sort_by_counting<4>(area, size);
      } else {
        sort_by_counting<2>(area, size);
      }
      return weigh<1>(area.second, area.first, scratch, size, mass);
    }
    const auto with = [&]<int kItems>() {
      sort_by_buckets<kItems>(area, scratch, size, split);
      return weigh<kItems>(area.first, area.second, scratch, size, mass);
    };
    constexpr int kMax = kShortlistCapacity / kThreads;
    if constexpr (kMax > 5) {
      if (size <= 2 * kThreads) return with.template operator()<2>();
      if (size <= 5 * kThreads) return with.template operator()<5>();
    }
    return with.template operator()<kMax>();
  }

 private:
  static constexpr int kLongestCounted = 128;
  static_assert(kThreads >= 2 * kLongestCounted);

  // So many threads share one rank's count.
  template <int kCounters>
  __device__ static void sort_by_counting(SortArea& area, int size) {
    const int item = threadIdx.x / kCounters;
    const Rank rank = area.first[min(item, size - 1)];
    int place = 0;
#pragma unroll 4
    for (int other = threadIdx.x % kCounters; other < size; other += kCounters) {
      if (area.first[other] > rank) ++place;
    }
    for (int distance = 1; distance < kCounters; distance *= 2)
      place += __shfl_xor_sync(cuda::kAllLanes, place, distance);
    if (item < size && threadIdx.x % kCounters == 0) area.second[place] = rank;
    __syncthreads();
  }

  // Spreads the ranks of one part over `count` buckets: by score, or by index if all scores tie.
  class Buckets {
   public:
    __device__ Buckets(const Scratch& scratch, int part, int count) {
      const float lowest = math::value_of_key(scratch.lowest_key[part]);
      const float highest = math::value_of_key(scratch.highest_key[part]);
      // Most floats lie near zero, so scores of both signs are first moved to one side of it.
      shift_ = lowest < 0.0f && highest > 0.0f ? fminf(-2.0f * lowest, 1e38f) : 0.0f;
      top_key_ = math::ordered_key(highest + shift_);
      all_tie_ = lowest == highest;
      const uint32_t span = all_tie_ ? UINT32_MAX : top_key_ - math::ordered_key(lowest + shift_);
      scale_ = __fdividef(count - 1.0f, static_cast<float>(span));
    }

    __device__ int of(Rank rank) const {
      const uint32_t depth = all_tie_ ? ~static_cast<uint32_t>(rank)
                                      : top_key_ - math::ordered_key(score_of(rank) + shift_);
      return static_cast<int>(static_cast<float>(depth) * scale_);
    }

   private:
    float shift_;
    float scale_;
    uint32_t top_key_;
    bool all_tie_;
  };

  template <int kItems>
  __device__ static void find_extremes(const Rank (&ranks)[kItems], Scratch& scratch, Rank split) {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      uint32_t highest = 0;
      uint32_t lowest = UINT32_MAX;
#pragma unroll
      for (const Rank rank : ranks) {
        if ((rank < split) != (part == 1)) continue;
        highest = ::max(highest, static_cast<uint32_t>(rank >> 32));
        lowest = ::min(lowest, static_cast<uint32_t>(rank >> 32));
      }
      // The compiler folds each warp's operands into one atomic.
      atomicMax(&scratch.highest_key[part], highest);
      atomicMin(&scratch.lowest_key[part], lowest);
    }
    __syncthreads();
  }

  __device__ static void counts_to_starts(Scratch& scratch, int size) {
    constexpr int kShare = kBuckets / kThreads;
    int starts[kShare];
#pragma unroll
    for (int i = 0; i < kShare; ++i) starts[i] = scratch.starts[threadIdx.x * kShare + i];
    CountScan(scratch.count_scan).ExclusiveSum(starts, starts);
#pragma unroll
    for (int i = 0; i < kShare; ++i) scratch.starts[threadIdx.x * kShare + i] = starts[i];
    if (threadIdx.x == 0) scratch.starts[kBuckets] = size;
    __syncthreads();
  }

  template <int kItems>
  __device__ static void sort_by_buckets(SortArea& area, Scratch& scratch, int size, Rank split) {
    const auto exists = [&](int i) { return i * kThreads + static_cast<int>(threadIdx.x) < size; };
    Rank ranks[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i)
      ranks[i] = area.first[exists(i) ? i * kThreads + threadIdx.x : 0];
    find_extremes(ranks, scratch, split);

    const bool has_lower = scratch.highest_key[1] != 0;
    const Buckets upper(scratch, 0, has_lower ? kBuckets / 2 : kBuckets);
    const Buckets lower(scratch, 1, kBuckets / 2);
    int buckets[kItems];
    int slots[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const bool is_lower = ranks[i] < split;
      buckets[i] = Buckets(is_lower ? lower : upper).of(ranks[i]) + (is_lower ? kBuckets / 2 : 0);
      if (exists(i)) slots[i] = atomicAdd(&scratch.starts[buckets[i]], 1);
    }
    __syncthreads();
    counts_to_starts(scratch, size);

    int begins[kItems];
    int lengths[kItems];
    int longest = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      begins[i] = scratch.starts[buckets[i]];
      lengths[i] = exists(i) ? scratch.starts[buckets[i] + 1] - begins[i] : 0;
      longest = ::max(longest, lengths[i]);
      if (exists(i)) area.second[begins[i] + slots[i]] = ranks[i];
    }
    __syncthreads();

    int higher[kItems] = {};
#pragma unroll 1
    for (int other = 0; other < longest; ++other) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        const Rank rival = other < lengths[i] ? area.second[begins[i] + other] : 0;
        if (rival > ranks[i]) ++higher[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (exists(i)) area.first[begins[i] + higher[i]] = ranks[i];
    }
    __syncthreads();
  }

  template <int kItems, class Measure>
  __device__ static Shortlist weigh(const Rank* ranks, uint64_t* totals, Scratch& scratch, int size,
                                    Measure mass) {
    const int first = threadIdx.x * kItems;
    uint64_t masses[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) masses[i] = mass(score_of(ranks[min(first + i, size - 1)]));
    MassScan(scratch.mass_scan).InclusiveSum(masses, masses);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (first + i < size) totals[first + i] = masses[i];
    }
    __syncthreads();
    return {ranks, totals, size};
  }
};

}  // namespace opkiln::kernels::sampling
