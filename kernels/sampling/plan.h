// How a launch shares rows among blocks, and what shared memory it takes.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/core/gpu.h"
#include "kernels/core/portability.h"
#include "kernels/sampling/search.h"

namespace opkiln::kernels::sampling {

// One block is all that a row gets on the portable path, so it is as large as a block can be.
inline constexpr int kBlockThreads = 1024;
// Every warp repeats the row's bookkeeping, so more threads cost throughput on full grids.
inline constexpr int kClusterThreads = 256;
inline constexpr int kMaxClusterSize = 16;
// A thread takes its packs in pairs.
inline constexpr int kPackMultiple = 2;

// Shared memory is laid out as: fixed state, this block's candidates, then an area that holds the
// block's part of the row (in a cluster) and afterwards the sort.
inline constexpr int kFixedSharedBytes = 8 * kBins + 1024;
inline constexpr int kSortBytes = 2 * 8 * kShortlistCapacity;
// A cluster's blocks divide the shortlist's slots, down to this many each.
inline constexpr int kMinCandidates = 256;

// An SM's 228 KB, less 1 KB for each block, divided by three. With three blocks on an SM, one loads
// its row while the others search theirs. An SM of 100 KB holds one such block.
inline constexpr int kBytesForThreeBlocks = 75 * 1024;

// Workspace for each row whose shortlist goes to a second kernel, and how many rows share a launch.
inline constexpr int kHandoverBytes = 8 * kShortlistCapacity + 128;
inline constexpr int kHandoverRows = 1024;

struct Plan {
  int cluster_size;
  int packs_per_thread;  // of 16 bytes
  int candidates_per_block;
  int shared_bytes;
  bool hands_over = false;
};

inline int packs_per_thread(int64_t row_bytes, int threads) {
  return round_up(static_cast<int>(ceil_div<int64_t>(row_bytes, 16 * threads)), kPackMultiple);
}

// `row_bytes` includes what aligning the row's start down to 16 bytes may add.
inline Plan plan_block(int64_t row_bytes) {
  return {1, packs_per_thread(row_bytes, kBlockThreads), kShortlistCapacity,
          kFixedSharedBytes + 8 * kShortlistCapacity + kSortBytes};
}

inline Plan plan_cluster_of(int size, int64_t row_bytes) {
  const int packs = packs_per_thread(row_bytes, kClusterThreads * size);
  const int candidates = max(kShortlistCapacity / size / 2 * 2, kMinCandidates);
  const int area = max(16 * kClusterThreads * packs, kSortBytes);
  return {size, packs, candidates, kFixedSharedBytes + 8 * candidates + area};
}

// Empty if no cluster of this card can hold a row.
inline std::optional<Plan> plan_cluster(const Gpu& gpu, int64_t batch, int64_t row_bytes,
                                        bool draws) {
  const int max_size = min(gpu.max_cluster_size, kMaxClusterSize);
  if (!gpu.has_clusters() || row_bytes > int64_t{max_size} * gpu.shared_bytes) return std::nullopt;
  const auto of = [&](int size) { return plan_cluster_of(size, row_bytes); };

  // The smallest cluster spends the least on barriers, which is what counts on a full grid.
  int size = 1;
  while (size < max_size && of(size).shared_bytes > kBytesForThreeBlocks) ++size;
  if (of(size).shared_bytes > gpu.shared_bytes) return std::nullopt;

  // Where SMs would stand idle, a larger one shortens each pass instead. Past eight
  // blocks, the exchanges cost as much as that saves.
  const auto useful = static_cast<int>(
      min<int64_t>(ceil_div<int64_t>(row_bytes, 4 * 16 * kClusterThreads), min(max_size, 8)));
  const auto affordable = static_cast<int>(gpu.sms / batch);
  Plan plan = of(max(size, min(useful, affordable)));

  // A second kernel repays its launch only after three waves of clusters, and large ones at that.
  plan.hands_over = draws && size > 4 && batch * size > 3 * 3 * gpu.sms;
  return plan;
}

}  // namespace opkiln::kernels::sampling
