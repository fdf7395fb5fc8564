// A histogram of 64-bit sums that a team fills in parts, one part in each block's shared memory.
//
// The parts are never merged whole. Each block adds its bins up in 32 sections; a search reads all
// members' section sums, and then the 32 bins of just one section. Every block does the same
// search, so nothing needs to be sent back.
#pragma once

#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

#include "kernels/cuda/types.cuh"
#include "kernels/sampling/search.h"

namespace opkiln::kernels::sampling {

struct HistogramStorage {
  // Shared memory adds 32-bit words in hardware, and 64-bit ones only in a retry loop.
  // The last bin takes a row's whole tail, so while adding it has one copy for each lane.
  static constexpr int kWords = kBins + cuda::kWarpSize;
  alignas(16) uint32_t low[kWords];
  alignas(16) uint32_t high[kWords];
  uint64_t sections[cuda::kWarpSize];
  uint64_t team_through[cuda::kWarpSize];  // running total over the team's sections
  Bin found[2];
};

template <class Team, int kThreads>
class TeamHistogram {
  static constexpr int kSectionBins = kBins / cuda::kWarpSize;
  static constexpr int kQuads = kBins / 4;
  static_assert(kSectionBins == cuda::kWarpSize && kThreads >= kQuads);

 public:
  // A block barrier must come before the first add.
  __device__ explicit TeamHistogram(HistogramStorage& storage) : storage_(storage) { clear(); }

  __device__ void begin() {
    if (is_used_) {
      Team::sync();  // Others may still be reading the last one.
      clear();
      __syncthreads();
    }
    is_used_ = true;
  }

  // Several at once, so that the adds overlap. Adding a zero costs less than branching round it.
  template <int kCount, class Amount>
  __device__ __forceinline__ void add(const int (&bins)[kCount], const Amount (&amounts)[kCount]) {
    int words[kCount];
    uint32_t old[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      words[i] = bins[i] == kBins - 1 ? kBins + threadIdx.x % cuda::kWarpSize : bins[i];
      old[i] = atomicAdd(&storage_.low[words[i]], static_cast<uint32_t>(amounts[i]));
    }
    if constexpr (sizeof(Amount) == 8) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        atomicAdd(&storage_.high[words[i]], static_cast<uint32_t>((amounts[i] + old[i]) >> 32));
      }
    }
  }

  // Returns the total over the team.
  __device__ uint64_t finish() {
    __syncthreads();
    if (threadIdx.x / cuda::kWarpSize == (kQuads - 1) / cuda::kWarpSize) fold_last_bin();
    if (threadIdx.x < kQuads) {
      const uint4 low = reinterpret_cast<const uint4*>(storage_.low)[threadIdx.x];
      const uint4 high = reinterpret_cast<const uint4*>(storage_.high)[threadIdx.x];
      const uint64_t quad = join(low.x, high.x + high.y + high.z + high.w) + low.y + low.z + low.w;
      using Reduce = cub::WarpReduce<uint64_t, kSectionBins / 4>;
      typename Reduce::TempStorage unused;
      const uint64_t section = Reduce(unused).Sum(quad);
      if (threadIdx.x % (kSectionBins / 4) == 0)
        storage_.sections[threadIdx.x / (kSectionBins / 4)] = section;
    }
    Team::sync();
    if (threadIdx.x < cuda::kWarpSize) {
      storage_.team_through[threadIdx.x] = running_total(
          sum_over_team([](const HistogramStorage& part) { return part.sections[threadIdx.x]; }));
    }
    __syncthreads();
    return storage_.team_through[cuda::kWarpSize - 1];
  }

  // One warp for each target. Targets lie in [1, total].
  __device__ BinPair locate(uint64_t first, uint64_t second) {
    const int warp = threadIdx.x / cuda::kWarpSize;
    const int lane = threadIdx.x % cuda::kWarpSize;
    if (warp < 2) {
      const uint64_t target = warp == 0 ? first : second;
      const int section =
          __popc(__ballot_sync(cuda::kAllLanes, storage_.team_through[lane] < target));
      const int bin = section * kSectionBins + lane;
      const uint64_t amount = sum_over_team(
          [&](const HistogramStorage& part) { return join(part.low[bin], part.high[bin]); });
      const uint64_t through =
          (section > 0 ? storage_.team_through[section - 1] : 0) + running_total(amount);
      if (through - amount < target && target <= through) {
        storage_.found[warp] = {bin, through - amount, through};
      }
    }
    __syncthreads();
    return {storage_.found[0], storage_.found[1]};
  }

 private:
  __device__ static uint64_t join(uint32_t low, uint32_t high) {
    return uint64_t{high} << 32 | low;
  }

  __device__ static uint64_t running_total(uint64_t amount) {
    using Scan = cub::WarpScan<uint64_t>;
    typename Scan::TempStorage unused;
    Scan(unused).InclusiveSum(amount, amount);
    return amount;
  }

  // Unrolled, so that the remote reads travel together.
  template <class Read>
  __device__ __forceinline__ uint64_t sum_over_team(Read read) const {
    constexpr int kBatch = lesser(Team::kMaxSize, 8);
    uint64_t sum = 0;
    for (int first = 0; first < Team::size(); first += kBatch) {
      uint64_t parts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        parts[i] = read(*Team::at(lesser(first + i, Team::size() - 1), &storage_));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sum += first + i < Team::size() ? parts[i] : 0;
    }
    return sum;
  }

  // By the warp that goes on to read that bin.
  __device__ void fold_last_bin() {
    const int lane = threadIdx.x % cuda::kWarpSize;
    using Reduce = cub::WarpReduce<uint64_t>;
    typename Reduce::TempStorage unused;
    const uint64_t amount =
        Reduce(unused).Sum(join(storage_.low[kBins + lane], storage_.high[kBins + lane]));
    if (lane == 0) {
      storage_.low[kBins - 1] = static_cast<uint32_t>(amount);
      storage_.high[kBins - 1] = static_cast<uint32_t>(amount >> 32);
    }
    __syncwarp();
  }

  __device__ void clear() {
    for (int quad = threadIdx.x; quad < HistogramStorage::kWords / 4; quad += kThreads) {
      reinterpret_cast<uint4*>(storage_.low)[quad] = {};
      reinterpret_cast<uint4*>(storage_.high)[quad] = {};
    }
  }

  HistogramStorage& storage_;
  bool is_used_ = false;
};

}  // namespace opkiln::kernels::sampling
