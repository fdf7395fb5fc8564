// The sampling kernel: one cluster runs search.h over one row.
//
// Each thread keeps to its own slice of the row (slice.cuh), and each block fills its own part of
// the histogram (histogram.cuh) and its own list of candidates. The lists then move to one block,
// the leader, which sorts them (sort.cuh) while the other blocks make room for the next row.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/ptx/arithmetic.cuh"
#include "kernels/sampling/histogram.cuh"
#include "kernels/sampling/plan.h"
#include "kernels/sampling/search.h"
#include "kernels/sampling/sieves.cuh"
#include "kernels/sampling/slice.cuh"
#include "kernels/sampling/sort.cuh"

namespace opkiln::kernels::sampling {

// A row's shortlist, in global memory, for a second kernel to conclude.
template <class Weights>
struct Handover {
  int size;  // 0 if the row is already done
  Rank split;
  Request request;
  Decision<Weights> decision;
  alignas(16) Rank ranks[kShortlistCapacity];
};

template <int kThreads>
struct FixedStorage {
  union {
    HistogramStorage histogram;
    typename ShortlistSort<kThreads>::Scratch sort;
  };
  alignas(16) uint32_t warp_top_keys[kThreads / cuda::kWarpSize];
  Request request;
  Rank cut;
  int candidate_count;
};

template <class T, class Weights, class Cluster, int kThreads>
class ClusterRow {
  using RowSlice = Slice<T, Weights, Cluster, kThreads, (Cluster::kMaxSize > 1)>;
  using Scores = typename RowSlice::Scores;
  using Sort = ShortlistSort<kThreads>;
  static constexpr int kStep = RowSlice::kStep;
  // More maxima bound a large k more tightly, and give the first pass independent work.
  static constexpr int kMaxima = kStep / 2;

  static_assert(sizeof(FixedStorage<kThreads>) <= kFixedSharedBytes);
  static_assert(sizeof(SortArea) == kSortBytes);
  static_assert(sizeof(Handover<Weights>) <= kHandoverBytes);

 public:
  __device__ ClusterRow(const Params& params, const Plan& plan, int64_t index,
                        Handover<Weights>* handover, std::byte* shared)
      : fixed_(*reinterpret_cast<FixedStorage<kThreads>*>(shared)),
        candidates_(reinterpret_cast<Rank*>(shared + kFixedSharedBytes)),
        capacity_(plan.candidates_per_block),
        slice_(static_cast<const T*>(params.scores) + index * params.row_stride, params.vocabulary,
               plan.packs_per_thread, area()),
        histogram_(fixed_.histogram),
        ranking_(params.vocabulary),
        handover_(handover) {
    slice_.start_staging(/*is_last_use=*/params.filtered == nullptr);
    if (threadIdx.x == cuda::kWarpSize) {  // The first thread may have an edge of the row to load.
      fixed_.request = Request(params, index);
      fixed_.candidate_count = 0;
    }
    if (handover != nullptr && is_leader()) handover->size = 0;
  }

  // Valid once top_score has returned.
  __device__ const Request& request() const { return fixed_.request; }

  __device__ float top_score() {
    uint32_t highest_bits = 0;
    for (float& maximum : maxima_) maximum = Weights::kWeightless;
    slice_.for_each_as_it_arrives([&](const Scores& scores, unsigned /*n*/) {
#pragma unroll
      for (int i = 0; i < kMaxima; ++i) {
        const float a = scores[i];
        const float b = scores[i + kMaxima];
        if constexpr (Weights::kRefusesNegative) {
          // As integers, which Hopper compares three at a time. Unsigned, negatives come out on
          // top.
          maxima_[i] = __int_as_float(
              __vimax3_s32(__float_as_int(maxima_[i]), __float_as_int(a), __float_as_int(b)));
          highest_bits = __vimax3_u32(highest_bits, math::bits_of(a), math::bits_of(b));
        } else {
          maxima_[i] = ptx::max_nan(maxima_[i], ptx::max_nan(a, b));
        }
      }
    });
    // The NaN that `largest` returns is positive, so its key is the highest.
    const uint32_t own =
        math::ordered_key(highest_bits > math::bits_of(-0.0f) ? math::kNan : largest());
    const uint32_t warps = __reduce_max_sync(cuda::kAllLanes, own);
    if (lane() == 0) fixed_.warp_top_keys[threadIdx.x / cuda::kWarpSize] = warps;
    Cluster::sync();

    // Each lane reads the keys of four warps.
    constexpr int kQuads = kThreads / cuda::kWarpSize / 4;
    static_assert(kQuads * Cluster::kMaxSize <= cuda::kWarpSize);
    const int block_rank = min(lane() / kQuads, Cluster::size() - 1);
    const uint4 keys =
        *Cluster::at(block_rank, reinterpret_cast<uint4*>(fixed_.warp_top_keys) + lane() % kQuads);
    return math::value_of_key(
        __reduce_max_sync(cuda::kAllLanes, ::max(::max(keys.x, keys.y), ::max(keys.z, keys.w))));
  }

  // For a window that may hold much of the row.
  template <class Range, class Steps, class Measure>
  __device__ __forceinline__ uint64_t tally(Range window, ScoreBins<Steps> bins, Measure measure) {
    constexpr bool kIsSmall = requires { measure.grain(); };
    if constexpr (kIsSmall) {
      histogram_.begin(measure.grain());
    } else {
      histogram_.begin();
    }
    const int tail = histogram_.own_tail_bin();
    slice_.for_each_in_any_order([&](const Scores& scores, unsigned n) {
      [[maybe_unused]] int places[kStep];
      [[maybe_unused]] uint32_t amounts[kStep];
#pragma unroll
      for (int i = 0; i < kStep; ++i) {
        const bool is_inside = window.contains(ranking_.rank(scores[i], slice_.index_of(n + i)));
        const int bin = is_inside ? bins.steps.below_top(scores[i], tail) : tail;
        if constexpr (kIsSmall) {
          places[i] = bin;
          amounts[i] = is_inside
                           ? measure.in_grains(scores[i], bin / static_cast<unsigned>(kSectionBins))
                           : 0;
        } else if (is_inside) {
          histogram_.add(bin, measure(scores[i]));
        }
      }
      if constexpr (kIsSmall) histogram_.add_small(places, amounts);
    });
    return histogram_.finish();
  }

  // For a window that is already narrow. Ties come in long runs of one bin, which add up here.
  template <class Measure>
  __device__ __forceinline__ uint64_t tally(Window window, RankBins bins, Measure measure) {
    histogram_.begin();
    int run_bin = 0;
    uint64_t run = 0;
    for_each_in(window, window, SingleSieve<Weights>(window), [&](float score, Rank rank) {
      if (const int bin = bins.bin(rank); bin != run_bin) {
        if (run != 0) histogram_.add(run_bin, run);
        run_bin = bin;
        run = 0;
      }
      run += measure(score);
      return true;
    });
    if (run != 0) histogram_.add(run_bin, run);
    return histogram_.finish();
  }

  template <class Steps>
  __device__ uint64_t tally_maxima(Window window, ScoreBins<Steps> bins) {
    histogram_.begin();
    const int tail = histogram_.own_tail_bin();
    int places[kMaxima];
    uint32_t amounts[kMaxima];
#pragma unroll
    for (int i = 0; i < kMaxima; ++i) {
      places[i] = bins.steps.below_top(maxima_[i], tail);
      amounts[i] = window.may_contain(maxima_[i]) ? 1 : 0;
    }
    histogram_.add_small(places, amounts);
    return histogram_.finish();
  }

  __device__ BinPair locate(uint64_t first, uint64_t second) {
    return histogram_.locate(first, second);
  }

  __device__ __forceinline__ bool gather(Window top) { return gather(top, top, FloorSieve(top)); }

  __device__ __forceinline__ bool gather(Window upper, Window lower) {
    if (upper.low == lower.low) return gather(upper, upper, SingleSieve<Weights>(upper));
    return gather(upper, lower, PairSieve<Weights>(upper, lower));
  }

  // Only the leader's first warp gets the outcome, and nobody if it is left to a second kernel.
  __device__ Outcome conclude(const Decision<Weights>& decision, const Request& request) {
    if (handover_ != nullptr) {
      hand_over(decision);
      return {};
    }
    // From here on the leader's staged scores and histogram are overwritten.
    if (Cluster::block_rank() == 0) {
      Sort::prepare(fixed_.sort);
      collect_candidates();
      __syncthreads();
    }
    release();
    if (Cluster::block_rank() != 0) return {};
    const Shortlist list =
        Sort::run(*area(), fixed_.sort, list_size_, split_, decision.mass(request));
    return threadIdx.x < cuda::kWarpSize ? decision.make(request, list) : Outcome{};
  }

  // After this no block reads from another, so each may exit.
  __device__ void release() {
    if (!is_released_) Cluster::sync_relaxed();
    is_released_ = true;
  }

  __device__ static bool is_leader() { return Cluster::block_rank() == 0 && threadIdx.x == 0; }

  // Only the leader is sure to know the cut.
  __device__ void write_filtered(float* out, Rank leaders_cut) {
    if (is_leader()) fixed_.cut = leaders_cut;
    Cluster::sync();
    const Rank cut = *Cluster::at(0, &fixed_.cut);
    const float temperature = request().temperature;
    Cluster::sync();
    slice_.for_each_in_global([&](const Scores& logits, unsigned n) {
#pragma unroll
      for (int start = 0; start < kStep; start += 4) {
        cuda::Pack<float> pack;
        const int index = slice_.index_of(n + start);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float logit = logits[start + i];
          pack.values[i] = filtered_logit(logit, ranking_.rank(logit, index + i), cut, temperature);
        }
        if (slice_.exists(index) && slice_.exists(index + 3) &&
            cuda::is_pack_aligned(out + index)) {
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
  __device__ static int lane() { return threadIdx.x % cuda::kWarpSize; }

  __device__ SortArea* area() const { return reinterpret_cast<SortArea*>(candidates_ + capacity_); }

  __device__ float largest() const {
    return ptx::max_nan(ptx::max_nan(maxima_[0], maxima_[1]), ptx::max_nan(maxima_[2], maxima_[3]));
  }

  // `upper` does not lie below `lower`. Stops when `visit` returns false.
  template <class Sieve, class Visit>
  __device__ __forceinline__ void for_each_in(Window upper, Window lower, Sieve sieve,
                                              Visit visit) const {
    if (largest() < score_of(lower.low)) return;
    slice_.for_each_passing(sieve, [&](float score, int index) {
      const Rank rank = ranking_.rank(score, index);
      return !(upper.contains(rank) | lower.contains(rank)) || visit(score, rank);
    });
  }

  template <class Sieve>
  __device__ __forceinline__ bool gather(Window upper, Window lower, Sieve sieve) {
    for_each_in(upper, lower, sieve, [&](float /*score*/, Rank rank) {
      // Unlike atomicAdd, this is not wrapped in a warp vote that few lanes would share.
      const int slot =
          atomicInc(reinterpret_cast<unsigned*>(&fixed_.candidate_count), UINT32_MAX - 1);
      if (slot < capacity_) candidates_[slot] = rank;
      return slot < capacity_;
    });
    split_ = upper.low;
    Cluster::sync();

    block_count_ = lane() < Cluster::size() ? *Cluster::at(lane(), &fixed_.candidate_count) : 0;
    list_size_ = __reduce_add_sync(cuda::kAllLanes, block_count_);
    if (list_size_ <= kShortlistCapacity && __all_sync(cuda::kAllLanes, block_count_ <= capacity_))
      return true;

    Cluster::sync();
    if (threadIdx.x == 0) fixed_.candidate_count = 0;
    __syncthreads();
    return false;
  }

  __device__ void hand_over(const Decision<Weights>& decision) {
    const int offset =
        __reduce_add_sync(cuda::kAllLanes, lane() < Cluster::block_rank() ? block_count_ : 0);
    for (int i = threadIdx.x; i < fixed_.candidate_count; i += kThreads)
      handover_->ranks[offset + i] = candidates_[i];
    if (is_leader()) {
      handover_->size = list_size_;
      handover_->split = split_;
      handover_->request = request();
      handover_->decision = decision;
    }
  }

  // An equal share of the block's threads copies each block's list, a few reads at a time.
  __device__ void collect_candidates() {
    constexpr int kInFlight = 5;
    const int producers =
        Cluster::size() == 1 ? kThreads : kThreads >> (32 - __clz(Cluster::size() - 1));
    const int block_rank =
        threadIdx.x >> (31 - __clz(producers));  // past the cluster, the count is 0
    int offset = 0;
    typename cub::WarpScan<int>::TempStorage unused;
    cub::WarpScan<int>(unused).ExclusiveSum(block_count_, offset);
    Rank* to = area()->first + __shfl_sync(cuda::kAllLanes, offset, block_rank);
    const int count = __shfl_sync(cuda::kAllLanes, block_count_, block_rank);

#pragma unroll 1
    for (int first = threadIdx.x & (producers - 1); first < count; first += kInFlight * producers) {
      const Rank* from = Cluster::at(block_rank, candidates_);
      Rank ranks[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * producers < count) ranks[i] = from[first + i * producers];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * producers < count) to[first + i * producers] = ranks[i];
      }
    }
  }

  FixedStorage<kThreads>& fixed_;
  Rank* candidates_;
  int capacity_;
  RowSlice slice_;
  ClusterHistogram<Cluster, kThreads> histogram_;
  Ranking ranking_;
  Handover<Weights>* handover_;
  float maxima_[kMaxima];
  Rank split_ = 0;  // the low end of the upper window that was gathered
  int list_size_ = 0;
  int block_count_ = 0;  // lane i has the length of block i's list
  bool is_released_ = false;
};

template <class T, class Weights, class Cluster, int kThreads>
__device__ __forceinline__ void sample_row(const Params& params, const Plan& plan,
                                           int64_t first_row,
                                           Handover<Weights>* handover = nullptr) {
  const int64_t index = first_row + Cluster::index();
  extern __shared__ __align__(16) std::byte shared[];
  ClusterRow<T, Weights, Cluster, kThreads> row(params, plan, index, handover, shared);

  const Outcome outcome = search<Weights>(row, row.request());
  row.release();
  if (params.filtered == nullptr) {
    if (row.is_leader()) outcome.store(params, index);
  } else if constexpr (kAreLogits<Weights>) {
    row.write_filtered(params.filtered + index * params.vocabulary, outcome.cut);
  }
}

}  // namespace opkiln::kernels::sampling
