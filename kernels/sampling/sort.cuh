// Sorts a shortlist within one block: a sample sort of distinct ranks.
//
// A short list is sorted by counting, for each rank, the higher ones. A longer one first sorts a
// sample of itself that way, is dealt into the buckets between the sample's ranks, and counts only
// within buckets.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/sampling/search.h"

namespace opkiln::kernels::sampling {

// The sample's own sort is quadratic in this; buckets grow as it shrinks.
inline constexpr int kSplitters = 128;

struct SortArea {
  Rank first[kShortlistCapacity];
  Rank second[kShortlistCapacity];
};

template <int kThreads>
struct SortScratch {
  using BucketScan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using MassScan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  Rank splitters[kSplitters];
  int bucket_starts[kSplitters + 2];
  uint8_t buckets[kShortlistCapacity];
  typename BucketScan::TempStorage bucket_scan;
  typename MassScan::TempStorage mass_scan;
};

__device__ __forceinline__ int count_higher(Rank rank, const Rank* ranks, int begin, int end,
                                            int step = 1) {
  int higher = 0;
#pragma unroll 8
  for (int i = begin; i < end; i += step) higher += ranks[i] > rank ? 1 : 0;
  return higher;
}

// Writes from[0], from[stride], ... to `to` in descending order. Two threads share each count.
template <int kThreads>
__device__ void sort_by_counting(const Rank* from, int stride, int count, Rank* to) {
  static_assert(kThreads >= 2 * kSplitters);
  const int item = threadIdx.x / 2;
  const int half = threadIdx.x % 2;
  const Rank rank = item < count ? from[item * stride] : 0;
  int place =
      item < count ? count_higher(rank, from, half * stride, count * stride, 2 * stride) : 0;
  place += __shfl_xor_sync(cuda::kAllLanes, place, 1);
  if (item < count && half == 0) to[place] = rank;
}

// The ranks come in area.first. Returns the half of the area that holds them sorted.
template <int kThreads>
__device__ Rank* sort_descending(SortArea& area, SortScratch<kThreads>& scratch, int size) {
  if (size <= kSplitters) {
    sort_by_counting<kThreads>(area.first, 1, size, area.second);
    __syncthreads();
    return area.second;
  }
  sort_by_counting<kThreads>(area.first, size / kSplitters, kSplitters, scratch.splitters);
  if (threadIdx.x < kSplitters + 2) scratch.bucket_starts[threadIdx.x] = 0;
  __syncthreads();

  // Bucket b holds the ranks that have b splitters above them.
  constexpr int kItems = ceil_div(kShortlistCapacity, kThreads);
  Rank ranks[kItems];
  int buckets[kItems];
  int slots[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    ranks[i] = area.first[lesser<int>(i * kThreads + threadIdx.x, size - 1)];
    buckets[i] = 0;
  }
#pragma unroll
  for (int step = kSplitters; step > 0; step /= 2) {
    const int advance = greater(step / 2, 1);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      buckets[i] += scratch.splitters[buckets[i] + advance - 1] > ranks[i] ? advance : 0;
    }
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (i * kThreads + threadIdx.x < size)
      slots[i] = atomicAdd(&scratch.bucket_starts[buckets[i]], 1);
  }
  __syncthreads();

  int start = threadIdx.x < kSplitters + 2 ? scratch.bucket_starts[threadIdx.x] : 0;
  typename SortScratch<kThreads>::BucketScan(scratch.bucket_scan).ExclusiveSum(start, start);
  if (threadIdx.x < kSplitters + 2) scratch.bucket_starts[threadIdx.x] = start;
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (i * kThreads + threadIdx.x < size) {
      const int place = scratch.bucket_starts[buckets[i]] + slots[i];
      area.second[place] = ranks[i];
      scratch.buckets[place] = buckets[i];
    }
  }
  __syncthreads();

  for (int place = threadIdx.x; place < size; place += kThreads) {
    const Rank rank = area.second[place];
    const int begin = scratch.bucket_starts[scratch.buckets[place]];
    const int end = scratch.bucket_starts[scratch.buckets[place] + 1];
    area.first[begin + count_higher(rank, area.second, begin, end)] = rank;
  }
  __syncthreads();
  return area.first;
}

// Sorts the ranks in area.first and adds up their masses.
template <int kThreads, class Measure>
__device__ Shortlist sort_and_weigh(SortArea& area, SortScratch<kThreads>& scratch, int size,
                                    Measure mass) {
  const Rank* ranks = sort_descending(area, scratch, size);
  uint64_t* totals = ranks == area.first ? area.second : area.first;

  const int share = ceil_div(size, kThreads);
  const int begin = threadIdx.x * share;
  const int end = lesser(begin + share, size);
  uint64_t total = 0;
  for (int i = begin; i < end; ++i) total += mass(score_of(ranks[i]));
  typename SortScratch<kThreads>::MassScan(scratch.mass_scan).ExclusiveSum(total, total);
  for (int i = begin; i < end; ++i) totals[i] = total += mass(score_of(ranks[i]));
  __syncthreads();
  return {ranks, totals, size};
}

}  // namespace opkiln::kernels::sampling
