// Sorts pairs by expert and cuts them into groups, as kernels/moe/groups.h describes.
//
// It is a counting sort, 256 experts at a time. Each warp places a stretch of the pairs and has a
// histogram of its own, so the order is stable, and results are the same in every run. Every block
// counts all pairs, which spares a second launch.

#include <cub/warp/warp_scan.cuh>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/moe/moe.h"

namespace opkiln::kernels::moe {
namespace {

using cuda::kWarpSize;

constexpr int kWindowBits = 8;
constexpr int kWindow = 1 << kWindowBits;
constexpr int kWindowWarps = kWindow / kWarpSize;
constexpr int kMaxWarps = 32;
constexpr int kLists = GroupSizes::kMaxLists;
constexpr int kAtOnce = 8;  // ids that a lane has on their way

// Of places, and of each list's groups.
struct Counts {
  int places;
  int groups[kLists];

  __device__ friend Counts operator+(Counts a, const Counts& b) {
    a.places += b.places;
#pragma unroll
    for (int i = 0; i < kLists; ++i) a.groups[i] += b.groups[i];
    return a;
  }
};

__device__ __forceinline__ Counts counts_for(int rows, const GroupSizes& sizes) {
  Counts counts{rows, {rows / sizes.rows[0]}};
  const int left = rows - counts.groups[0] * sizes.rows[0];
#pragma unroll
  for (int i = 0; i < kLists; ++i)
    counts.groups[i] += left <= sizes.rows[i] && left > (i + 1 < kLists ? sizes.rows[i + 1] : 0);
  return counts;
}

// `start` has what comes before this expert.
__device__ __forceinline__ void list_groups(const Groups& groups, int expert, const Counts& own,
                                            const Counts& start) {
  int first = 0;
#pragma unroll
  for (int list = 0; list < kLists; ++list) {
    const int size = groups.sizes.rows[list];
    Group* into = groups.lists + int64_t{list} * groups.capacity + start.groups[list];
#pragma unroll 1
    for (int i = 0; i < own.groups[list]; ++i, first += size) {
      *reinterpret_cast<int4*>(into + i) = {expert, start.places + first,
                                            min(size, own.places - first), 0};
    }
  }
}

// The lanes that have the same key, of kWindowBits and one more.
__device__ __forceinline__ unsigned lanes_like(int key) {
  unsigned same = cuda::kAllLanes;
#pragma unroll
  for (int bit = 0; bit <= kWindowBits; ++bit) {
    const unsigned have = __ballot_sync(cuda::kAllLanes, key >> bit & 1);
    same &= key >> bit & 1 ? have : ~have;
  }
  return same;
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    group_pairs(const __grid_constant__ GroupParams p, const int stretch) {
  __shared__ int histograms[kMaxWarps][kWindow];
  __shared__ int others[2][kWindow];  // the pairs before this block's, and those after
  __shared__ Counts of_warps[kWindowWarps];
  const Groups& groups = p.groups;
  const int warps = blockDim.x / kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int block_begin = blockIdx.x * warps * stretch;
  const int block_end = min(p.pairs, block_begin + warps * stretch);
  const int begin = block_begin + warp * stretch;
  const int end = min(p.pairs, begin + stretch);
  cuda::pdl_trigger();
  cuda::pdl_wait();

  Counts done{};
  for (int window = 0; window < max(p.experts, 1); window += kWindow) {
    const auto key_of = [&](int64_t id) {
      return id >= window && id < min(window + kWindow, p.experts) ? int(id - window) : kWindow;
    };
    const int64_t first_id = begin + lane < end ? p.ids[begin + lane] : -1;
    const auto id_at = [&](int pair) {
      return pair == begin + lane ? first_id : pair < end ? p.ids[pair] : -1;
    };
    int* histogram = histograms[warp];
#pragma unroll
    for (int i = 0; i < kWindow; i += kWarpSize) histogram[i + lane] = 0;
    if (threadIdx.x < kWindow) others[0][threadIdx.x] = others[1][threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 1
    for (int pair = begin + lane; pair < end; pair += kWarpSize) {
      if (const int key = key_of(id_at(pair)); key < kWindow) atomicAdd(histogram + key, 1);
    }
#pragma unroll 1
    for (int first = threadIdx.x; first < p.pairs && gridDim.x > 1; first += kAtOnce * blockDim.x) {
      int64_t ids[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        ids[i] = p.ids[min<int>(first + i * blockDim.x, p.pairs - 1)];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int pair = first + i * blockDim.x;
        const int key = key_of(ids[i]);
        if (key < kWindow && pair < p.pairs && (pair < block_begin || pair >= block_end))
          atomicAdd(others[pair >= block_end] + key, 1);
      }
    }
    __syncthreads();

    Counts own{};
    Counts start{};
    if (warp < kWindowWarps) {
      int rows = others[0][threadIdx.x] + others[1][threadIdx.x];
#pragma unroll 8
      for (int i = 0; i < warps; ++i) rows += histograms[i][threadIdx.x];
      own = counts_for(rows, groups.sizes);
      using Scan = cub::WarpScan<Counts>;
      typename Scan::TempStorage unused;
      Counts all;
      Scan(unused).ExclusiveScan(
          own, start, Counts{}, [](auto a, auto b) { return a + b; }, all);
      if (lane == 0) of_warps[warp] = all;
    }
    __syncthreads();
    if (warp < kWindowWarps) {
#pragma unroll
      for (int i = 0; i < kWindowWarps; ++i) {
        if (i == warp) start = start + done;
        done = done + of_warps[i];
      }
#pragma unroll 8
      for (int i = 0, place = start.places + others[0][threadIdx.x]; i < warps; ++i) {
        const int count = histograms[i][threadIdx.x];
        histograms[i][threadIdx.x] = place;
        place += count;
      }
      if (blockIdx.x == 0) list_groups(groups, window + threadIdx.x, own, start);
    }
    __syncthreads();

#pragma unroll 1
    for (int pair = begin + lane; pair - lane < end; pair += kWarpSize) {
      const int64_t id = id_at(pair);
      const int key = key_of(id);
      const unsigned same = lanes_like(key);
      const int place = key < kWindow ? histogram[key] + __popc(same & ((1u << lane) - 1)) : 0;
      __syncwarp();
      if (key < kWindow) {
        groups.pairs[place] = pair;
        groups.places[pair] = place;
        if (same >> lane == 1) histogram[key] = place + 1;
      } else if (pair < end && (id < 0 || id >= p.experts)) {
        groups.places[pair] = id == -1 ? Groups::kSkipped : Groups::kInvalid;
      }
      __syncwarp();
    }
  }
#pragma unroll
  for (int list = 0; list < kLists; ++list) {
    if (blockIdx.x == 0 && threadIdx.x == list) groups.counts[list] = done.groups[list];
  }
}

}  // namespace

void run_cuda(const GroupParams& p, Stream stream) {
  const Gpu gpu = current_gpu();
  const int warps = min(max(ceil_div(p.pairs, kWarpSize), kWindowWarps), kMaxWarps);
  const int stretch = round_up(ceil_div(p.pairs, warps * ceil_div(gpu.sms, 4)), kWarpSize);
  cuda::launch(group_pairs,
               {.action = "grouping tokens by expert",
                .stream = stream,
                .blocks = ceil_div(p.pairs, warps * stretch),
                .threads = warps * kWarpSize,
                .pdl = gpu.pdl},
               p, stretch);
}

}  // namespace opkiln::kernels::moe
