// The sweep of lines that lie side by side.
//
// A thread has kLanes neighbouring lines and walks down some of their rows, so a warp's loads are
// neighbours. The threads of a line merge through shared memory. Mapping reads the rows again.
#pragma once

#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/sweep/merge.cuh"

namespace opkiln::kernels::sweep {

template <class Rule, int kLanes, class Params>
class ColumnsBlock {
  using T = typename Rule::Stored;
  using S = typename Rule::S;
  using Row = cuda::Lanes<T, kLanes>;
  static constexpr Traits kRule = Rule::kTraits;
  static constexpr int kRows = rows_in_flight(kLanes);

 public:
  __device__ ColumnsBlock(const Params& params, const ColumnsPlan& plan, Phase phase, void* shared)
      : params_(params),
        lines_(params.operands.lines),
        plan_(plan),
        phase_(phase),
        x_(threadIdx.x % plan.across),
        y_(threadIdx.x / plan.across),
        width_(plan.across * kLanes),
        factors_(static_cast<FactorsOf<Rule>*>(shared)),
        cells_(reinterpret_cast<SummaryOf<Rule>*>(factors_ + width_)) {
    // The last launch goes backward, to find what the first read last still in L2.
    const unsigned block = phase == Phase::kLast ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    chunk_ = block / static_cast<unsigned>(plan.tiles);
    first_line_ = int64_t{block % static_cast<unsigned>(plan.tiles)} * width_;
    const int64_t line = first_line_ + x_ * kLanes;
    top_ = line + (lines_.outer > 1 ? line / lines_.inner * (lines_.middle - 1) * lines_.inner : 0);

    const int turn = plan.down * kRows;
    const bool is_last = phase == Phase::kLast;
    first_row_ = chunk_ * (is_last ? plan.chunk_rows : turn) + y_;
    step_ = is_last ? turn : plan.chunks * turn;
    end_row_ = is_last ? min(lines_.middle, (chunk_ + 1) * plan.chunk_rows) : lines_.middle;
    if (line >= lines_.count()) end_row_ = 0;
  }

  __device__ __forceinline__ void run(const Workspace<Rule>& workspace) {
    if (phase_ == Phase::kLast) prefetch();  // The factors take a while.
    cuda::pdl_wait();
    cuda::pdl_trigger();
    if constexpr (!kRule.factors_need_summary) {
      share_factors([](int, int64_t) { return empty_summary<Rule>(); });
      walk<kRule.summarizes, true>();
    } else if (phase_ != Phase::kLast) {
      walk<true, false>();
    }

    if (kRule.summarizes && phase_ != Phase::kLast) {
      merge_rows<Rule>(cells_, plan_.down, width_);
      each_line([&](int cell, int64_t line) {
        if (phase_ == Phase::kWhole) return Rule::record(params_, line, cells_[cell]);
        workspace.of_chunk(chunk_, line) = cells_[cell];
      });
    }
    if (kRule.factors_need_summary && phase_ != Phase::kFirst) {
      share_factors([&](int cell, int64_t line) {
        return phase_ == Phase::kWhole ? cells_[cell] : workspace.of_line(line);
      });
      walk<false, true>();
    }
  }

 private:
  // Shared memory holds lane 0 of all threads, then lane 1, and so on, which avoids bank conflicts.
  __device__ int cell_of(int lane) const { return lane * plan_.across + x_; }

  template <class Body>
  __device__ __forceinline__ void each_line(const Body& body) const {
    for (int lane = y_; lane < kLanes; lane += plan_.down) {
      const int64_t line = first_line_ + x_ * kLanes + lane;
      if (line < lines_.count()) body(cell_of(lane), line);
    }
  }

  template <class Source>
  __device__ __forceinline__ void share_factors(const Source& summary_of) {
    each_line([&](int cell, int64_t line) {
      factors_[cell] = Rule::factors(params_, line, summary_of(cell, line));
    });
    __syncthreads();
  }

  __device__ int64_t offset_of(int64_t row) const { return top_ + row * lines_.inner; }

  __device__ __forceinline__ void prefetch() const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (const int64_t row = first_row_ + i * plan_.down; row < end_row_) {
        ptx::prefetch_l2(static_cast<const T*>(params_.operands.x) + offset_of(row));
      }
    }
  }

  template <bool kSummarizes, bool kMaps>
  __device__ __forceinline__ void walk() {
    S centers[kLanes];
    SummaryOf<Rule> summaries[kLanes];
    FactorsOf<Rule> factors[kLanes];
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t line = min(first_line_ + x_ * kLanes + lane, lines_.count() - 1);
      centers[lane] = Rule::center(params_, line);
      summaries[lane] = empty_summary<Rule>();
      if constexpr (kMaps) factors[lane] = factors_[cell_of(lane)];
    }

    const Operands& operands = params_.operands;
    const auto take = [&]<int kCount>(int64_t row) {
      Row xs[kCount], gs[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int64_t offset = offset_of(row + i * plan_.down);
        xs[i] = Row::load(static_cast<const T*>(operands.x) + offset);
        gs[i] = kRule.inputs == 2 ? Row::load(static_cast<const T*>(operands.g) + offset) : xs[i];
      }
      if constexpr (kSummarizes) {
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) {
          S x[kCount], g[kCount];
#pragma unroll
          for (int i = 0; i < kCount; ++i) x[i] = xs[i][lane], g[i] = gs[i][lane];
          summaries[lane] = Rule::merge(summaries[lane], Rule::summarize(centers[lane], x, g));
        }
      }
      if constexpr (kMaps) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          S results[kLanes];
#pragma unroll
          for (int lane = 0; lane < kLanes; ++lane) {
            results[lane] = Rule::apply(factors[lane], xs[i][lane], gs[i][lane]);
          }
          Row::store(static_cast<T*>(operands.out) + offset_of(row + i * plan_.down), results);
        }
      }
    };
    int64_t row = first_row_;
#pragma unroll 1
    for (; row + (kRows - 1) * plan_.down < end_row_; row += step_) {
      take.template operator()<kRows>(row);
    }
#pragma unroll 1
    for (; row < end_row_; row += plan_.down) take.template operator()<1>(row);

    if constexpr (kSummarizes) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane)
        cells_[y_ * width_ + cell_of(lane)] = summaries[lane];
    }
  }

  const Params& params_;
  const Lines& lines_;
  const ColumnsPlan& plan_;
  Phase phase_;
  int x_, y_;
  int width_;  // lines in this block
  FactorsOf<Rule>* factors_;
  SummaryOf<Rule>* cells_;  // [down, width]
  int64_t chunk_, first_line_;
  int64_t top_;  // the offset of this thread's first line in row 0
  int64_t first_row_, step_, end_row_;
};

template <class Rule, int kLanes, class Params>
__global__ void __launch_bounds__(kColumnThreads, 2)
    sweep_columns(const __grid_constant__ Params params, const __grid_constant__ ColumnsPlan plan,
                  Workspace<Rule> workspace, Phase phase) {
  extern __shared__ uint4 held[];
  ColumnsBlock<Rule, kLanes, Params>(params, plan, phase, held).run(workspace);
}

}  // namespace opkiln::kernels::sweep
