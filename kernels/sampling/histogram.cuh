// A histogram of 64-bit sums that a cluster fills in parts, one part in each block's shared memory.
//
// The parts are never merged whole. Each block adds its bins up by sections; a search reads all
// blocks' section sums, and then the bins of just one section. Every block does the same search,
// so nothing needs to be sent back.
//
// The tail bin may take most of a row, so it is spread over the last section, a word for each lane.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "kernels/cuda/types.cuh"
#include "kernels/sampling/search.h"

namespace opkiln::kernels::sampling {

inline constexpr int kSections = kBins / kSectionBins;
static_assert(kSections == cuda::kWarpSize && kSectionBins == cuda::kWarpSize);

struct HistogramStorage {
  // Shared memory adds 32-bit words in hardware, and 64-bit ones only in a retry loop.
  alignas(16) uint32_t low[kBins];
  alignas(16) uint32_t high[kBins];
  uint64_t sections[kSections];
  uint64_t cluster_through[kSections];  // running total over the cluster's sections
  Bin found[2];
};

template <class Cluster, int kThreads>
class ClusterHistogram {
  static constexpr int kQuads = kBins / 4;
  static_assert(kThreads >= kQuads);

 public:
  // A block barrier must come before the first add.
  __device__ explicit ClusterHistogram(HistogramStorage& storage) : storage_(storage) { clear(); }

  __device__ static int own_tail_bin() { return kTailBin + threadIdx.x % cuda::kWarpSize; }

  // Amounts will be given without the low bits that `grain` says are zero.
  __device__ void begin(Grain grain = {}) {
    if (is_used_) {
      Cluster::sync();  // Others may still be reading the last one.
      clear();
      __syncthreads();
    }
    is_used_ = true;
    grain_ = grain;
  }

  __device__ void add(int bin, uint64_t amount) {
    const uint32_t old = atomicAdd(&storage_.low[bin], static_cast<uint32_t>(amount));
    const auto upper = static_cast<uint32_t>((amount + old) >> 32);
    if (upper != 0) atomicAdd(&storage_.high[bin], upper);
  }

  // Atomics bound the speed of a full pass. Small amounts seldom carry, so they take just one.
  template <int kCount>
  __device__ __forceinline__ void add_small(const int (&bins)[kCount],
                                            const uint32_t (&amounts)[kCount]) {
    uint32_t old[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) old[i] = atomicAdd(&storage_.low[bins[i]], amounts[i]);
    uint32_t fullest = 0;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) fullest = __vimax3_u32(fullest, old[i], old[i + 1]);
    if (fullest <= UINT32_MAX - Grain::kLimit) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (old[i] + amounts[i] < old[i]) atomicAdd(&storage_.high[bins[i]], 1);
    }
  }

  // Returns the total over the cluster.
  __device__ uint64_t finish() {
    __syncthreads();
    if (threadIdx.x < kQuads) {
      constexpr int kLanes = kSectionBins / 4;
      const uint4 low = reinterpret_cast<const uint4*>(storage_.low)[threadIdx.x];
      const uint4 high = reinterpret_cast<const uint4*>(storage_.high)[threadIdx.x];
      uint64_t sum = join(low.x, high.x + high.y + high.z + high.w) + low.y + low.z + low.w;
#pragma unroll
      for (int distance = 1; distance < kLanes; distance *= 2)
        sum += __shfl_xor_sync(cuda::kAllLanes, sum, distance);
      const int section = threadIdx.x / kLanes;
      if (threadIdx.x % kLanes == 0) storage_.sections[section] = sum << grain_.zero_bits(section);
    }
    Cluster::sync();
    if (threadIdx.x < kSections) {
      storage_.cluster_through[threadIdx.x] = running_total(sum_over_cluster(
          [](const HistogramStorage& part) { return part.sections[threadIdx.x]; }));
    }
    __syncthreads();
    return storage_.cluster_through[kSections - 1];
  }

  // One warp for each target. Targets lie in [1, total].
  __device__ BinPair locate(uint64_t first, uint64_t second) {
    const int warp = threadIdx.x / cuda::kWarpSize;
    const int lane = threadIdx.x % cuda::kWarpSize;
    if (warp < 2) {
      const uint64_t target = warp == 0 ? first : second;
      const int section =
          __popc(__ballot_sync(cuda::kAllLanes, storage_.cluster_through[lane] < target));
      const uint64_t before = section > 0 ? storage_.cluster_through[section - 1] : 0;
      const int bin = section * kSectionBins + lane;
      if (bin >= kTailBin) {
        if (lane == 0) storage_.found[warp] = {kTailBin, before, storage_.cluster_through[section]};
      } else {
        const uint64_t amount = sum_over_cluster([&](const HistogramStorage& part) {
                                  return join(part.low[bin], part.high[bin]);
                                })
                                << grain_.zero_bits(section);
        const uint64_t through = before + running_total(amount);
        if (through - amount < target && target <= through)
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
  __device__ __forceinline__ uint64_t sum_over_cluster(Read read) const {
    constexpr int kBatch = min(Cluster::kMaxSize, 8);
    uint64_t sum = 0;
#pragma unroll
    for (int first = 0; first < Cluster::kMaxSize; first += kBatch) {
      if (first >= Cluster::size()) break;
      uint64_t parts[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < Cluster::size()) parts[i] = read(*Cluster::at(first + i, &storage_));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sum += parts[i];
    }
    return sum;
  }

  __device__ void clear() {
    if (threadIdx.x < kQuads) {
      reinterpret_cast<uint4*>(storage_.low)[threadIdx.x] = {};
      reinterpret_cast<uint4*>(storage_.high)[threadIdx.x] = {};
    }
  }

  HistogramStorage& storage_;
  Grain grain_;
  bool is_used_ = false;
};

}  // namespace opkiln::kernels::sampling
