// The sampling kernel: one team runs search.h over one row.
//
// Each thread keeps to its own slice of the row (slice.cuh), and each block fills its own part of
// the histogram (histogram.cuh) and its own list of candidates. The lists then move to the team's
// first block, which sorts them (sort.cuh) while the other blocks make room for the next row.
#pragma once

#include <cub/block/block_reduce.cuh>
#include <cub/warp/warp_scan.cuh>
#include <cuda/functional>

#include "kernels/cuda/ptx/arithmetic.cuh"
#include "kernels/cuda/team.cuh"
#include "kernels/sampling/histogram.cuh"
#include "kernels/sampling/plan.h"
#include "kernels/sampling/search.h"
#include "kernels/sampling/slice.cuh"
#include "kernels/sampling/sort.cuh"

namespace opkiln::kernels::sampling {

template <int kThreads>
struct FixedStorage {
  using MaxReduce = cub::BlockReduce<uint32_t, kThreads>;

  union {
    HistogramStorage histogram;
    SortScratch<kThreads> sort;
  };
  typename MaxReduce::TempStorage max_reduce;
  uint32_t top_key;
  int candidate_count;
  Rank cut;
};

template <class T, class Weights, class Team, int kThreads>
class TeamRow {
  static constexpr bool kStaged = Team::kMaxSize > 1;
  using RowSlice = Slice<T, Weights, Team, kThreads, kStaged>;
  static constexpr int kPackSize = RowSlice::kPackSize;
  // More maxima bound a large k more tightly, and give the first pass independent work.
  static constexpr int kMaxima = 4;

  static_assert(sizeof(FixedStorage<kThreads>) <= kFixedSharedBytes);
  static_assert(sizeof(SortArea) == kSortBytes);

 public:
  __device__ TeamRow(const T* scores, int vocabulary, const Plan& plan, std::byte* shared)
      : fixed_(*reinterpret_cast<FixedStorage<kThreads>*>(shared)),
        candidates_(reinterpret_cast<Rank*>(shared + kFixedSharedBytes)),
        capacity_(plan.candidates_per_block),
        slice_(scores, vocabulary, plan.packs_per_thread, area()),
        histogram_(fixed_.histogram),
        ranking_(vocabulary) {
    slice_.start_staging();
    if (threadIdx.x == 0) fixed_.candidate_count = 0;
  }

  __device__ void await_scores() const { slice_.finish_staging(); }

  __device__ float top_score() {
    float lowest = 0.0f;
    for (float& maximum : maxima_) maximum = Weights::kWeightless;
    slice_.for_each([&](const float(&scores)[kPackSize], int /*first*/) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        maxima_[i % kMaxima] = ptx::max_keeping_nan(maxima_[i % kMaxima], scores[i]);
        if constexpr (Weights::kRefusesNegative) lowest = fminf(lowest, scores[i]);
      }
    });
    // The NaN that the instruction returns is positive, so its key is the highest.
    uint32_t key = math::ordered_key(lowest < 0.0f ? math::kNan : largest());
    key = typename FixedStorage<kThreads>::MaxReduce(fixed_.max_reduce)
              .Reduce(key, ::cuda::maximum<>());
    if (threadIdx.x == 0) fixed_.top_key = key;
    Team::sync();
    return math::value_of_key(__reduce_max_sync(cuda::kAllLanes, from_lane_member(fixed_.top_key)));
  }

  // For a window that may hold much of the row.
  template <class Range, class Steps, class Measure>
  __device__ __forceinline__ uint64_t tally(Range window, ScoreBins<Steps> bins, Measure measure) {
    histogram_.begin();
    slice_.for_each([&](const float(&scores)[kPackSize], int first) {
      int places[kPackSize];
      decltype(measure(0.0f)) amounts[kPackSize];
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const Rank rank = ranking_.rank(scores[i], first + i);
        const bool is_inside = window.contains(rank);
        places[i] = is_inside ? bins.bin(scores[i], rank) : kBins - 1;
        amounts[i] = is_inside ? measure(scores[i]) : 0;
      }
      histogram_.add(places, amounts);
    });
    return histogram_.finish();
  }

  // For a window that is already narrow.
  template <class Measure>
  __device__ __forceinline__ uint64_t tally(Window window, RankBins bins, Measure measure) {
    histogram_.begin();
    for_each_in(window, window, [&](float score, Rank rank) {
      histogram_.add({bins.bin(score, rank)}, {measure(score)});
    });
    return histogram_.finish();
  }

  template <class Bins>
  __device__ uint64_t tally_maxima(Window window, Bins bins) {
    histogram_.begin();
    int places[kMaxima];
    uint32_t amounts[kMaxima];
#pragma unroll
    for (int i = 0; i < kMaxima; ++i) {
      amounts[i] = window.may_contain(maxima_[i]) ? 1 : 0;
      places[i] = amounts[i] != 0 ? bins.bin(maxima_[i], 0) : kBins - 1;
    }
    histogram_.add(places, amounts);
    return histogram_.finish();
  }

  __device__ BinPair locate(uint64_t first, uint64_t second) {
    return histogram_.locate(first, second);
  }

  __device__ __forceinline__ bool gather(Window upper, Window lower) {
    for_each_in(upper, lower, [&](float /*score*/, Rank rank) {
      const int slot = atomicAdd(&fixed_.candidate_count, 1);
      if (slot < capacity_) candidates_[slot] = rank;
    });
    Team::sync();

    member_count_ = from_lane_member(fixed_.candidate_count);
    list_size_ = __reduce_add_sync(cuda::kAllLanes, member_count_);
    if (list_size_ <= kShortlistCapacity && __all_sync(cuda::kAllLanes, member_count_ <= capacity_))
      return true;

    Team::sync();
    if (threadIdx.x == 0) fixed_.candidate_count = 0;
    __syncthreads();
    return false;
  }

  // Overwrites the first block's staged scores and histogram.
  __device__ Shortlist sort(const ByMass<Weights>& mass) {
    if (Team::member() == 0) collect_candidates();
    release();
    if (Team::member() != 0) return {};
    const Shortlist sorted = sort_and_weigh(*area(), fixed_.sort, list_size_, mass);
    return threadIdx.x == 0 ? sorted : Shortlist{};
  }

  // After this no member reads from another, so each may exit.
  __device__ void release() {
    if (!is_released_) Team::sync();
    is_released_ = true;
  }

  __device__ static bool is_leader() { return Team::member() == 0 && threadIdx.x == 0; }

  // Only the leader knows the cut.
  __device__ void write_filtered(float* out, Rank leaders_cut, float temperature) {
    if (is_leader()) fixed_.cut = leaders_cut;
    Team::sync();
    const Rank cut = *Team::at(0, &fixed_.cut);
    Team::sync();
    slice_.for_each_in_global([&](const float(&logits)[kPackSize], int first) {
#pragma unroll
      for (int start = 0; start < kPackSize; start += 4) {
        cuda::Pack<float> pack;
        const int index = first + start;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float logit = logits[start + i];
          pack.values[i] = filtered_logit(logit, ranking_.rank(logit, index + i), cut, temperature);
        }
        if (slice_.is_whole(first) && cuda::is_pack_aligned(out + index)) {
          cuda::store_pack(out + index, pack);
          continue;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (slice_.exists(index + i)) out[index + i] = pack.values[i];
        }
      }
    });
  }

 private:
  __device__ SortArea* area() const { return reinterpret_cast<SortArea*>(candidates_ + capacity_); }

  __device__ float largest() const {
    return ptx::max_keeping_nan(ptx::max_keeping_nan(maxima_[0], maxima_[1]),
                                ptx::max_keeping_nan(maxima_[2], maxima_[3]));
  }

  // Lane i gets member i's value, and the other lanes 0.
  template <class Value>
  __device__ static Value from_lane_member(Value& shared) {
    const int lane = threadIdx.x % cuda::kWarpSize;
    return lane < Team::size() ? *Team::at(lane, &shared) : 0;
  }

  // `upper` does not lie below `lower`.
  template <class Visit>
  __device__ __forceinline__ void for_each_in(Window upper, Window lower, Visit visit) const {
    if (largest() < score_of(lower.low)) return;
    slice_.for_each_match(
        [&](float score) { return upper.may_contain(score) | lower.may_contain(score); },
        [&](float score, int index) {
          const Rank rank = ranking_.rank(score, index);
          if (upper.contains(rank) || lower.contains(rank)) visit(score, rank);
        });
  }

  // An equal share of the block's threads copies each member's list, a few reads at a time.
  __device__ void collect_candidates() {
    constexpr int kInFlight = 5;
    const int copiers = kThreads / Team::size();
    const int member = threadIdx.x / copiers;  // may be one past the team, whose count is 0
    int offset = 0;
    typename cub::WarpScan<int>::TempStorage unused;
    cub::WarpScan<int>(unused).ExclusiveSum(member_count_, offset);
    Rank* to = area()->first + __shfl_sync(cuda::kAllLanes, offset, member);
    const int count = __shfl_sync(cuda::kAllLanes, member_count_, member);

    for (int first = threadIdx.x % copiers; first < count; first += kInFlight * copiers) {
      Rank ranks[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        ranks[i] = Team::at(member, candidates_)[lesser(first + i * copiers, count - 1)];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * copiers < count) to[first + i * copiers] = ranks[i];
      }
    }
  }

  FixedStorage<kThreads>& fixed_;
  Rank* candidates_;
  int capacity_;
  RowSlice slice_;
  TeamHistogram<Team, kThreads> histogram_;
  Ranking ranking_;
  float maxima_[kMaxima];
  int list_size_ = 0;
  int member_count_ = 0;  // lane i has the length of member i's list
  bool is_released_ = false;
};

// `on_loaded` runs once the row has arrived, and memory is about to fall idle.
template <class T, class Weights, class Team, int kThreads, class OnLoaded>
__device__ __forceinline__ void sample_row(const Params& params, const Plan& plan, int64_t index,
                                           OnLoaded on_loaded) {
  extern __shared__ __align__(16) std::byte shared[];
  TeamRow<T, Weights, Team, kThreads> row(
      static_cast<const T*>(params.scores) + index * params.row_stride, params.vocabulary, plan,
      shared);
  const Request request(params, index);
  row.await_scores();
  on_loaded();

  const Outcome outcome = search<Weights>(row, request);
  row.release();
  if (request.draws) {
    if (row.is_leader()) {
      params.tokens[index] = outcome.token;
      params.logprobs[index] = outcome.logprob;
    }
  } else if constexpr (std::is_same_v<Weights, LogitWeights>) {
    row.write_filtered(params.filtered + index * params.vocabulary, outcome.cut,
                       request.temperature);
  }
}

}  // namespace opkiln::kernels::sampling
