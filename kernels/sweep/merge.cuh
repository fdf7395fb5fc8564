// Merging summaries between lanes, within a block and between blocks. The order is fixed, so the
// result is the same on every run, and every thread gets the very same bits.
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/sweep/plan.h"

namespace opkiln::kernels::sweep {

template <class Rule>
using SummaryOf = typename Rule::template Summary<typename Rule::S>;
template <class Rule>
using FactorsOf = typename Rule::template Factors<typename Rule::S>;

template <class Rule>
__device__ __forceinline__ SummaryOf<Rule> empty_summary() {
  return Rule::template empty<typename Rule::S>();
}

// Over the first `count` of each `width` lanes, the others being empty. `width` is a power of two.
template <class Rule>
__device__ __forceinline__ SummaryOf<Rule> merge_lanes(SummaryOf<Rule> mine, int count,
                                                       int width = cuda::kWarpSize) {
  for (int distance = 1; distance < count; distance *= 2) {
    SummaryOf<Rule> other = mine;
    for (auto& value : other.at) value = __shfl_down_sync(cuda::kAllLanes, value, distance, width);
    mine = Rule::merge(mine, other);
  }
  for (auto& value : mine.at) value = __shfl_sync(cuda::kAllLanes, value, 0, width);
  return mine;
}

// Merges the rows of `cells`, which is [rows, columns] in shared memory, into the first. It begins
// and ends with a block barrier.
template <class Rule>
__device__ __forceinline__ void merge_rows(SummaryOf<Rule>* cells, int rows, int columns) {
  __syncthreads();
  while (rows > 1) {
    const int kept = (rows + 1) / 2;
    for (int i = threadIdx.x; i < (rows - kept) * columns; i += blockDim.x) {
      cells[i] = Rule::merge(cells[i], cells[i + kept * columns]);
    }
    rows = kept;
    __syncthreads();
  }
}

// Where the launches of a sweep that is not whole leave their summaries.
template <class Rule>
struct Workspace {
  SummaryOf<Rule>* cells;
  int64_t chunks;
  int64_t lines;

  __device__ SummaryOf<Rule>& of_chunk(int64_t chunk, int64_t line) const {
    return cells[chunk * lines + line];
  }
  __device__ SummaryOf<Rule>& of_line(int64_t line) const { return of_chunk(chunks, line); }
};

inline constexpr int kMergeThreads = 256;

// A block takes `across` lines, and its threads share each line's chunks.
template <class Rule, class Params>
__global__ void __launch_bounds__(kMergeThreads)
    merge_chunks(const __grid_constant__ Params params, Workspace<Rule> workspace, int across) {
  __shared__ SummaryOf<Rule> cells[kMergeThreads];
  const int down = kMergeThreads / across;
  const int64_t line = int64_t{blockIdx.x} * across + threadIdx.x % across;
  cuda::pdl_wait();
  cuda::pdl_trigger();

  SummaryOf<Rule> total = empty_summary<Rule>();
  if (line < workspace.lines) {
#pragma unroll 4
    for (int64_t chunk = threadIdx.x / across; chunk < workspace.chunks; chunk += down) {
      total = Rule::merge(total, workspace.of_chunk(chunk, line));
    }
  }
  cells[threadIdx.x] = total;
  merge_rows<Rule>(cells, down, across);
  if (threadIdx.x < across && line < workspace.lines) {
    workspace.of_line(line) = cells[threadIdx.x];
    Rule::record(params, line, cells[threadIdx.x]);
  }
}

}  // namespace opkiln::kernels::sweep
