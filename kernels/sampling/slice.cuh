// One thread's share of a row: 16-byte packs, the same ones in every pass.
//
// Warps of different blocks take turns along the row, since a real vocabulary has its likely
// tokens near the start and would otherwise fill one block's candidate list alone. The row's start
// is aligned down to a pack; positions outside the row are never read and count as weightless.
#pragma once

#include <cuda_pipeline.h>

#include "kernels/cuda/types.cuh"

namespace opkiln::kernels::sampling {

// A staged slice is copied into shared memory once. An unstaged one is read again in each pass.
template <class T, class Weights, class Team, int kThreads, bool kStaged>
class Slice {
  using Pack = cuda::Pack<T>;

 public:
  static constexpr int kPackSize = Pack::kSize;

  __device__ Slice(const T* row, int vocabulary, int packs, void* stage)
      : row_(row),
        stage_(static_cast<Pack*>(stage) + threadIdx.x),
        vocabulary_(vocabulary),
        packs_(packs) {
    const int warp = threadIdx.x / cuda::kWarpSize;
    const int lane = threadIdx.x % cuda::kWarpSize;
    const int lead = reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T);
    first_ = ((warp * Team::size() + Team::member()) * cuda::kWarpSize + lane) * kPackSize - lead;
    step_ = Team::size() * kThreads * kPackSize;
  }

  __device__ void start_staging() const {
    if constexpr (kStaged) {
      for (int pack = 0, index = first_; pack < packs_; ++pack, index += step_) {
        if (is_whole(index)) {
          __pipeline_memcpy_async(&stage_[pack * kThreads], row_ + index, sizeof(Pack));
        } else {
          stage_[pack * kThreads] = load_edge(index);
        }
      }
      __pipeline_commit();
    }
  }

  // No barrier follows: a thread reads only what it staged itself.
  __device__ void finish_staging() const {
    if constexpr (kStaged) __pipeline_wait_prior(0);
  }

  // Calls visit(scores, index of the first) for each pack.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    if constexpr (kStaged) {
#pragma unroll 2
      for (int pack = 0; pack < packs_; ++pack) {
        unpack(cuda::load_pack(stage_[pack * kThreads].values), first_ + pack * step_, visit);
      }
    } else {
      for_each_in_global(visit);
    }
  }

  // The same, even when the stage has been put to other use.
  template <class Visit>
  __device__ __forceinline__ void for_each_in_global(Visit visit) const {
    for (int pack = 0; pack < packs_; pack += kPacksInFlight) {
      Pack loaded[kPacksInFlight];
#pragma unroll
      for (int i = 0; i < kPacksInFlight; ++i) loaded[i] = load_global(pack + i);
#pragma unroll
      for (int i = 0; i < kPacksInFlight; ++i)
        unpack(loaded[i], first_ + (pack + i) * step_, visit);
    }
  }

  // Calls visit(score, index) for the few scores that match. They are first only marked, so that a
  // warp goes through `visit` once for many lanes instead of once for each match.
  template <class Matches, class Visit>
  __device__ __forceinline__ void for_each_match(Matches matches, Visit visit) const {
    constexpr int kBatch = kStaged ? 32 / kPackSize : kPacksInFlight;
    for (int pack = 0; pack < packs_; pack += kBatch) {
      Pack loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        loaded[i] = kStaged
                        ? cuda::load_pack(stage_[lesser(pack + i, packs_ - 1) * kThreads].values)
                        : load_global(pack + i);
      }
      uint32_t marks = 0;
#pragma unroll
      for (int i = 0; i < kBatch * kPackSize; ++i) {
        if (matches(static_cast<float>(loaded[i / kPackSize].values[i % kPackSize])))
          marks |= 1u << i;
      }
      for (; marks != 0; marks &= marks - 1) {
        const unsigned position = __ffs(marks) - 1;
        const int own_pack = pack + position / kPackSize;
        const int index = first_ + own_pack * step_ + position % kPackSize;
        if (!exists(index)) continue;
        const T score =
            kStaged ? stage_[own_pack * kThreads].values[position % kPackSize] : row_[index];
        visit(static_cast<float>(score), index);
      }
    }
  }

  __device__ bool is_whole(int index) const {
    return index >= 0 && index + kPackSize <= vocabulary_;
  }
  __device__ bool exists(int index) const { return index >= 0 && index < vocabulary_; }

 private:
  // Loads that go out together hide each other's latency, and take a register for every word.
  static constexpr int kPacksInFlight = 16 / kPackSize;

  __device__ Pack load_global(int pack) const {
    const int index = first_ + pack * step_;
    return is_whole(index) ? cuda::load_pack(row_ + index) : load_edge(index);
  }

  __device__ Pack load_edge(int index) const {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      pack.values[i] = exists(index + i) ? row_[index + i] : T(Weights::kWeightless);
    }
    return pack;
  }

  template <class Visit>
  __device__ __forceinline__ static void unpack(const Pack& pack, int index, Visit& visit) {
    float scores[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) scores[i] = static_cast<float>(pack.values[i]);
    visit(scores, index);
  }

  const T* row_;
  Pack* stage_;
  int vocabulary_;
  int packs_;
  int first_;
  int step_;
};

}  // namespace opkiln::kernels::sampling
