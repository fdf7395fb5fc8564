// The sweep of lines whose elements are neighbours.
//
// A chunk of a line goes to some lanes of a warp or to a block. Its threads copy it to shared
// memory, where each reads only what it copied itself: shared memory serves as registers that a
// loop can index. A line that fits a warp, a block or a cluster is thus read from memory once.
// Runs may start anywhere. Loads are whole aligned packs, and what lies outside the run is masked.
#pragma once

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/cuda/ptx/store.cuh"
#include "kernels/sweep/merge.cuh"

namespace opkiln::kernels::sweep {

// One thread's slots: every `width`th of its chunk.
template <class T>
class Slots {
 public:
  static constexpr int kSize = cuda::Pack<T>::kSize;

  __device__ Slots(const Lines& lines, const RunsPlan& plan, int64_t line, int64_t chunk, int lane)
      : run_(lines.inner),
        span_(plan.run_slots * kSize),
        pitch_(lines.middle * lines.inner),
        lane_(lane),
        width_(plan.width) {
    const int64_t first = chunk * plan.chunk_slots;
    const int64_t left = line < lines.middle ? plan.run_slots * lines.outer - first : 0;
    count_ = static_cast<int>(min<int64_t>(left, plan.chunk_slots));
    run_start_ = line * lines.inner;
    place_ = (first + lane) * kSize;
    step_ = width_ * kSize;
    if (lines.outer > 1) {
      run_start_ += place_ / span_ * pitch_;
      place_ %= span_;
      leap_ = step_ / span_ * pitch_;
      step_ %= span_;
    }
  }

  // Calls body(slot of the chunk, offset of its pack, first element in the run, one past the last).
  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
    int64_t run_start = run_start_;
    int64_t place = place_;
#pragma unroll 1
    for (int slot = lane_; slot < count_; slot += width_) {
      const int skew = static_cast<int>(run_start) & (kSize - 1);
      const int end = static_cast<int>(min<int64_t>(run_ + skew - place, kSize));
      if (end > 0) body(slot, run_start - skew + place, place == 0 ? skew : 0, end);
      run_start += leap_;
      place += step_;
      if (place >= span_) {
        place -= span_;
        run_start += pitch_;
      }
    }
  }

 private:
  int64_t run_, span_, pitch_;  // in elements: a run, its slots, and the way to the next run
  int64_t run_start_, place_;
  int64_t leap_ = 0;
  int step_, lane_, width_, count_;
};

// Over a chunk's threads and, if `is_cluster`, over the cluster's blocks.
template <class Rule>
__device__ __forceinline__ SummaryOf<Rule> merge_chunk(SummaryOf<Rule> summary, int width,
                                                       bool is_cluster, SummaryOf<Rule>* cells) {
  const int lanes = min(width, cuda::kWarpSize);
  const int lane = threadIdx.x % cuda::kWarpSize;
  summary = merge_lanes<Rule>(summary, lanes, lanes);
  if (width > cuda::kWarpSize) {
    const int warps = width / cuda::kWarpSize;
    if (lane == 0) cells[1 + threadIdx.x / cuda::kWarpSize] = summary;
    __syncthreads();
    summary = merge_lanes<Rule>(lane < warps ? cells[1 + lane] : empty_summary<Rule>(), warps);
  }
#if __CUDA_ARCH__ >= 900
  if (is_cluster) {
    using Cluster = cuda::Cluster;
    if (threadIdx.x == 0) cells[0] = summary;
    Cluster::sync();
    summary = merge_lanes<Rule>(
        lane < Cluster::size() ? *Cluster::at(lane, cells) : empty_summary<Rule>(),
        Cluster::size());
    ptx::barrier_cluster_arrive();
  }
#endif
  return summary;
}

template <class Rule, class Params>
__global__ void __launch_bounds__(kMaxRunThreads)
    sweep_runs(const __grid_constant__ Params params, const __grid_constant__ RunsPlan plan,
               Workspace<Rule> workspace, Phase phase) {
  using T = typename Rule::Stored;
  using S = typename Rule::S;
  constexpr Traits kRule = Rule::kTraits;
  constexpr int kSize = cuda::Pack<T>::kSize;
  extern __shared__ uint4 held[];
  const Operands& operands = params.operands;
  const Lines& lines = plan.lines;

  // The last launch goes backward, to find what the first read last still in L2.
  const unsigned block = phase == Phase::kLast ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const unsigned groups = blockDim.x / plan.width;
  const unsigned group = threadIdx.x / plan.width;
  const int lane = threadIdx.x - group * plan.width;
  const unsigned chunk = block % static_cast<unsigned>(plan.chunks);
  const int64_t line = int64_t{block / static_cast<unsigned>(plan.chunks)} * groups + group;
  const int64_t safe_line =
      kRule.summarizes ? min(line, lines.middle - 1) : line % operands.lines.middle;
  const Slots<T> slots(lines, plan, line, chunk, lane);
  T* const xs = reinterpret_cast<T*>(held + group * plan.chunk_slots * kRule.inputs);
  T* const gs = xs + (kRule.inputs - 1) * plan.chunk_slots * kSize;
  auto* cells = reinterpret_cast<SummaryOf<Rule>*>(held + groups * plan.chunk_slots * kRule.inputs);

  cuda::pdl_wait();
  cuda::pdl_trigger();
  const int64_t elements = lines.outer * lines.middle * lines.inner;
  slots.each([&](int slot, int64_t offset, int /*begin*/, int end) {
    const auto copy = [&](T* chunk_start, const void* tensor) {
      T* to = chunk_start + slot * kSize;
      const T* from = static_cast<const T*>(tensor) + offset;
      if (offset + kSize <= elements) return ptx::cp_async(to, from, 16);
#pragma unroll 1
      for (int i = 0; i < end; ++i) to[i] = from[i];  // The tensor ends within this pack.
    };
    copy(xs, operands.x);
    if constexpr (Rule::kTraits.inputs == 2) copy(gs, operands.g);
  });
  ptx::cp_async_commit_group();

  const auto widen = [](S(&values)[kSize], const T* from) {
    const cuda::Pack<T> pack = cuda::load_pack(from);
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = S(pack.values[i]);
  };
  const bool is_cluster = kRule.factors_need_summary && phase == Phase::kWhole && plan.chunks > 1;
  SummaryOf<Rule> summary = empty_summary<Rule>();
  if constexpr (kRule.summarizes) {
    if (phase == Phase::kLast) {
      summary = workspace.of_line(line);
    } else {
      const S center = Rule::center(params, safe_line);
      ptx::cp_async_wait_group<0>();
      slots.each([&](int slot, int64_t /*offset*/, int begin, int end) {
        if (end - begin == kSize) {
          S x[kSize], g[kSize];
          widen(x, xs + slot * kSize);
          widen(g, gs + slot * kSize);
          summary = Rule::merge(summary, Rule::summarize(center, x, g));
          return;
        }
#pragma unroll 1
        for (int i = slot * kSize + begin; i < slot * kSize + end; ++i) {
          const S x[] = {S(xs[i])}, g[] = {S(gs[i])};
          summary = Rule::merge(summary, Rule::summarize(center, x, g));
        }
      });
      summary = merge_chunk<Rule>(summary, plan.width, is_cluster, cells);
      if (phase == Phase::kFirst) {
        if (lane == 0) workspace.of_chunk(chunk, line) = summary;
        if constexpr (kRule.factors_need_summary) return;
      } else if (lane == 0 && chunk == 0 && line == safe_line) {
        Rule::record(params, line, summary);
      }
    }
  }

  const FactorsOf<Rule> factors = Rule::factors(params, safe_line, summary);
  ptx::cp_async_wait_group<0>();
  slots.each([&](int slot, int64_t offset, int begin, int end) {
    S x[kSize], g[kSize];
    widen(x, xs + slot * kSize);
    widen(g, gs + slot * kSize);
#pragma unroll
    for (int i = 0; i < kSize; ++i) x[i] = Rule::apply(factors, x[i], g[i]);
    const cuda::Pack<T> pack = cuda::narrow<T>(x);
    T* out = static_cast<T*>(operands.out) + offset;
    if (end - begin == kSize) return ptx::st_global_v4(out, pack);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i >= begin && i < end) out[i] = pack.values[i];
    }
  });
#if __CUDA_ARCH__ >= 900
  if (is_cluster)
    ptx::barrier_cluster_wait();  // The others may still be reading this block's summary.
#endif
}

}  // namespace opkiln::kernels::sweep
