// A prefix sum for the scheduler: lays the sequences end to end on an axis, each as long as a
// `cost` function says, and finds the one at a given place. Every block does this for itself, so no
// kernel has to plan.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "kernels/attention/sequence.h"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/types.cuh"

namespace opkiln::kernels::attention {

struct BatchScan {
  int64_t cost;
  bool has_valid_ranges;
};

// For a block's first kWarps warps. Each scans a stretch of the batch, and then seeks by itself,
// with a sequence in each lane.
template <int kWarps>
class Cursor {
 public:
  using Scans = BatchScan[kWarps];  // in shared memory

  struct Found {
    int sequence;
    int64_t end;
  };

  template <class Cost>
  __device__ __forceinline__ static BatchScan scan(const Params& p, Cost cost, Scans& scans) {
    const int warp = threadIdx.x / cuda::kWarpSize;
    const int end = min(p.batch, (warp + 1) * stretch(p));
    int64_t sum = 0;
    bool is_valid = true;
#pragma unroll 1
    for (int index = warp * stretch(p) + lane(); index < end; index += cuda::kWarpSize) {
      const Sequence sequence = sequence_at(p, index);
      sum += cost(sequence);
      is_valid &= sequence.has_valid_range;
    }
    is_valid = __all_sync(cuda::kAllLanes, is_valid) != 0;
    sum = running_sum(sum);
    if (lane() == cuda::kWarpSize - 1) scans[warp] = {sum, is_valid};
    ptx::bar_sync(kWarps * cuda::kWarpSize);

    BatchScan all{0, true};
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      all.cost += scans[i].cost;
      all.has_valid_ranges &= scans[i].has_valid_ranges;
    }
    return all;
  }

  // Before the first seek, passes over the stretches that end at or before `place`.
  __device__ __forceinline__ void skip_to(const Params& p, const Scans& scans, int64_t place) {
#pragma unroll
    for (int i = 0; i < kWarps - 1; ++i) {
      if (place < end_ + scans[i].cost) break;
      end_ += scans[i].cost;
      next_ += stretch(p);
    }
  }

  // `place` is below the total cost, and never less than in the call before.
  template <class Cost>
  __device__ __forceinline__ Found seek(const Params& p, Cost cost, int64_t place) {
    unsigned beyond;
    while ((beyond = __ballot_sync(cuda::kAllLanes, end_ > place)) == 0 && next_ < p.batch) {
      const int index = next_ + lane();
      next_ += cuda::kWarpSize;
      end_ = __shfl_sync(cuda::kAllLanes, end_, cuda::kWarpSize - 1) +
             running_sum(index < p.batch ? cost(sequence_at(p, index)) : 0);
    }
    const int owner = max(0, __ffs(beyond) - 1);
    // The clamp is for lengths that changed since the scan, as they may during a warm-up.
    return {max(0, min(next_ - cuda::kWarpSize + owner, p.batch - 1)),
            __shfl_sync(cuda::kAllLanes, end_, owner)};
  }

 private:
  __device__ static int lane() { return threadIdx.x % cuda::kWarpSize; }
  __device__ static int stretch(const Params& p) { return ceil_div<unsigned>(p.batch, kWarps); }

  __device__ __forceinline__ static int64_t running_sum(int64_t value) {
    using Scan = cub::WarpScan<int64_t>;
    typename Scan::TempStorage unused;
    Scan(unused).InclusiveSum(value, value);
    return value;
  }

  int next_ = 0;     // the first sequence that no lane has had
  int64_t end_ = 0;  // of this lane's sequence
};

}  // namespace opkiln::kernels::attention
