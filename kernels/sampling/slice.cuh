// One thread's share of a row: 16-byte packs, the same ones in every pass.
//
// Warps of different blocks take turns along the row, since a real vocabulary has its likely
// tokens near the start and would otherwise fill one block's candidate list alone. The row's start
// is aligned down to a pack; positions outside the row are never read and count as weightless.
#pragma once

#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/sampling/plan.h"

namespace opkiln::kernels::sampling {

// A staged slice is copied into shared memory once. An unstaged one is read again in each pass.
template <class T, class Weights, class Cluster, int kThreads, bool kStaged>
class Slice {
  using Pack = cuda::Pack<T>;
  static constexpr int kPackSize = Pack::kSize;

 public:
  // A pass takes this many scores at a time.
  static constexpr int kStep = 8;
  using Scores = float[kStep];

  __device__ Slice(const T* row, int vocabulary, int packs, void* stage)
      : row_(row),
        stage_(static_cast<Pack*>(stage) + threadIdx.x),
        vocabulary_(vocabulary),
        packs_(packs) {
    const int warp = threadIdx.x / cuda::kWarpSize;
    const int lane = threadIdx.x % cuda::kWarpSize;
    const int lead = reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T);
    first_ =
        ((warp * Cluster::size() + Cluster::block_rank()) * cuda::kWarpSize + lane) * kPackSize -
        lead;
    stride_ = Cluster::size() * kThreads * kPackSize;
  }

  __device__ void start_staging(bool is_last_use) const {
    if constexpr (kStaged) {
      const int begin = first_ < 0 ? 1 : 0;
      int end = packs_;
      while (end > begin && !is_whole(first_ + (end - 1) * stride_)) --end;
      const uint64_t policy = ptx::createpolicy(is_last_use);
      const auto copy = [&](int from, int to) {
#pragma unroll 4
        for (int pack = from; pack < to; ++pack) {
          ptx::cp_async_cache_hint(&stage_[pack * kThreads], row_ + (first_ + pack * stride_),
                                   policy);
        }
        ptx::cp_async_commit_group();
      };
      copy(begin, min(early_packs(), end));
      copy(max(early_packs(), begin), end);
      if (begin == 1) stage_[0] = load_edge(first_);
#pragma unroll 1
      for (int pack = end; pack < packs_; ++pack)
        stage_[pack * kThreads] = load_edge(first_ + pack * stride_);
    }
  }

  // The index in the row of the thread's n-th score.
  __device__ int index_of(unsigned n) const {
    return first_ + n / kPackSize * stride_ + n % kPackSize;
  }
  __device__ bool exists(int index) const { return static_cast<unsigned>(index) < vocabulary_; }

  // Calls visit(scores, n), where n counts the thread's scores before these.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    if constexpr (kStaged) {
      for_each_staged<1>(0, packs_, visit);
    } else {
      for_each_in_global(visit);
    }
  }

  // For a pass whose order does not matter. It meets what the one before left in the caches, and
  // leaves there what the next starts with.
  template <class Visit>
  __device__ __forceinline__ void for_each_in_any_order(Visit visit) const {
    if constexpr (kStaged) {
      for_each(visit);
    } else {
      for_each_in_global</*kBackward=*/true>(visit);
    }
  }

  // The first pass. It needs no barrier, since a thread reads only what it staged itself.
  template <class Visit>
  __device__ __forceinline__ void for_each_as_it_arrives(Visit visit) const {
    if constexpr (kStaged) {
      ptx::cp_async_wait_group<1>();
      for_each_staged<2>(0, early_packs(), visit);
      ptx::cp_async_wait_group<0>();
      for_each_staged<2>(early_packs(), packs_, visit);
    } else {
      for_each_in_global(visit);
    }
  }

  // The same, even when the stage has been put to other use.
  template <bool kBackward = false, class Visit>
  __device__ __forceinline__ void for_each_in_global(Visit visit) const {
    // Loads that go out together hide each other's latency, and take a register for every word.
    constexpr int kInFlight = 2 * kStepPacks;
#pragma unroll 1
    for (int done = 0; done < packs_; done += kInFlight) {
      const int pack = kBackward ? (packs_ - 1) / kInFlight * kInFlight - done : done;
      const int index = first_ + pack * stride_;
      Pack loaded[kInFlight];
      if (index >= 0 && is_whole(index + (kInFlight - 1) * stride_)) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          loaded[i] = cuda::load_pack(row_ + (index + i * stride_));
      } else {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) loaded[i] = load_edge(index + i * stride_);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; i += kStepPacks) unpack(loaded + i, pack + i, visit);
    }
  }

  // Calls visit(score, index) for the few scores that pass a sieve, until it returns false. They
  // are first only marked, so that a warp goes through `visit` once for many lanes, not once for
  // each.
  template <class Sieve, class Visit>
  __device__ __forceinline__ void for_each_passing(Sieve sieve, Visit visit) const {
    // One bit for each of the last 64 scores, the latest lowest.
    uint32_t older = UINT32_MAX;
    uint32_t newer = UINT32_MAX;
    bool goes_on = true;
    for_each([&](const Scores& scores, unsigned n) {
      older = __funnelshift_l(newer, older, kStep);
      if (sieve.surely_misses_all(scores)) {
        newer = __funnelshift_l(UINT32_MAX, newer, kStep);
      } else {
#pragma unroll
        for (const float score : scores) newer = __funnelshift_l(sieve.misses(score), newer, 1);
      }
      const unsigned last = n + kStep - 1;
      if (last % 64 != 63 && last + 1 < packs_ * kPackSize) return;

      for (uint64_t marks = ~(uint64_t{older} << 32 | newer); marks != 0 && goes_on;
           marks &= marks - 1) {
        const unsigned marked = last + 1 - __ffsll(marks);
        const int index = index_of(marked);
        if (!kStaged && !exists(index)) continue;
        const T score = kStaged ? stage_[marked / kPackSize * kThreads].values[marked % kPackSize]
                                : row_[index];
        goes_on = visit(static_cast<float>(score), index);
      }
      older = newer = UINT32_MAX;
    });
  }

 private:
  static constexpr int kStepPacks = kStep / kPackSize;
  static_assert(kPackMultiple % kStepPacks == 0);

  // These are copied as a group of their own, so that work on them overlaps the wait for the rest.
  __device__ int early_packs() const { return max(packs_ - 2 * kPackMultiple, 0); }

  template <int kUnroll, class Visit>
  __device__ __forceinline__ void for_each_staged(int begin, int end, Visit& visit) const {
#pragma unroll kUnroll
    for (int pack = begin; pack < end; pack += kStepPacks) {
      Pack loaded[kStepPacks];
#pragma unroll
      for (int i = 0; i < kStepPacks; ++i)
        loaded[i] = cuda::load_pack(stage_[(pack + i) * kThreads].values);
      unpack(loaded, pack, visit);
    }
  }

  __device__ bool is_whole(int index) const { return index + kPackSize <= vocabulary_; }

  __device__ Pack load_edge(int index) const {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      pack.values[i] = exists(index + i) ? row_[index + i] : T(Weights::kWeightless);
    }
    return pack;
  }

  template <class Visit>
  __device__ __forceinline__ static void unpack(const Pack* packs, int first_pack, Visit& visit) {
    Scores scores;
#pragma unroll
    for (int i = 0; i < kStep; ++i)
      scores[i] = static_cast<float>(packs[i / kPackSize].values[i % kPackSize]);
    visit(scores, static_cast<unsigned>(first_pack * kPackSize));
  }

  const T* row_;
  Pack* stage_;
  int vocabulary_;
  int packs_;
  int first_;
  int stride_;
};

}  // namespace opkiln::kernels::sampling
