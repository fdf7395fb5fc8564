// What a warp of the one-query kernel does with its tiles of keys: it finds, copies and weighs
// them.
#pragma once

#include <cfloat>

#include "kernels/attention/cuda/decode/one_query/block.cuh"
#include "kernels/cuda/ptx/arithmetic.cuh"
#include "kernels/cuda/ptx/mma.cuh"

namespace opkiln::kernels::attention::one_query {

// A warp's tiles in a sequence, one for each round. They start at multiples of 16, so each lies in
// one page.
struct Walk {
  __device__ Walk(const Params& p, int sequence, int own_key)
      : end(length_of(p, sequence)), key((begin(p) & -kKeys) + own_key) {}

  // Negative if it is bad.
  __device__ static int length_of(const Params& p, int sequence) {
    const int64_t length = p.lengths[sequence];
    return length < 0 || length > p.capacity ? -1 : length;
  }

  __device__ int begin(const Params& p) const { return max(end - p.window, 0); }
  // Where the table has the page of the tile so many keys on, or else the last page.
  __device__ Indices entry(const Params& p, int sequence, int ahead) const {
    return p.pages_of(sequence).from(min(key + ahead, p.capacity - 1) / p.page_size);
  }
  // Negative if it is bad, or if the tile has no key.
  __device__ int page(const Params& p, int64_t id, int ahead) const {
    return key + ahead < end && is_page(p, id) ? id : -1;
  }
  // The keys of this round's tile that the query sees.
  __device__ Range wanted(const Params& p) const { return {begin(p) - key, end - key}; }

  int end;
  int key;
};

// Of the first round. Asking for later ones as well is slower, even with TMA.
template <int kDim>
__device__ __forceinline__ void prefetch_tile(const Params& p, const Place& at, int key, int page) {
  const char* row =
      (at.lane < kKeys ? p.k : p.v).at(page, key % p.page_size + at.lane % kKeys, at.kv_head);
#pragma unroll
  for (int offset = 0; offset < 2 * kDim; offset += 128) ptx::prefetch_l2(row + offset);
}

// A lane's share of the copies of a tile's K and V. Eight lanes take each row.
template <int kDim>
class TileCopy {
 public:
  __device__ TileCopy(const Params& p, const Place& at, Walk walk, int page) {
    const int row = at.lane / 8;
    const Range wanted = page < 0 ? Range{} : walk.wanted(p);
    const auto rows_from = [](int first) { return ~0u << min(max(first, 0), kKeys); };
    unwanted_ = (~rows_from(wanted.begin) | rows_from(wanted.end)) >> row;
    k_ = p.k.at(max(page, 0), walk.key % p.page_size + row, at.kv_head) + at.lane % 8 * 16;
    v_ = p.v.at(max(page, 0), walk.key % p.page_size + row, at.kv_head) + at.lane % 8 * 16;
  }

  // `to` is non_uniform(), and this lane's first piece of K. Rows that are not wanted become zeros.
  template <bool kIsValues>
  __device__ __forceinline__ void start(const Params& p, uint8_t* to, uint64_t policy) const {
    const char* from = kIsValues ? v_ : k_;
    to += kIsValues ? sizeof(Storage<kDim>::keys) : 0;
#pragma unroll
    for (int row = 0; row < kKeys; row += 4, from += 4 * (kIsValues ? p.v : p.k).slot_stride) {
#pragma unroll
      for (int offset = 0; offset < 2 * kDim; offset += 128)
        ptx::cp_async_zfill(to + row * Storage<kDim>::kPitch + offset, from + offset,
                            unwanted_ >> row & 1, policy);
    }
    ptx::cp_async_commit_group();
  }

 private:
  const char* k_;
  const char* v_;
  uint32_t unwanted_;  // a bit for each row, from the lane's first
};

// Of the warp's tile of keys, as mma leaves them. `queries` are this lane's pieces of its head.
template <class T, int kDim>
__device__ __forceinline__ void add_scores(float (&scores)[4], const Storage<kDim>& memory,
                                           const Place& at, const uint4 (&queries)[kDim / 32]) {
  float more[4] = {};
#pragma unroll
  for (int i = 0; i < kDim / 32; ++i) {
    const auto load = [&](int row) {
      return *reinterpret_cast<const uint4*>(
          &memory.keys[at.warp][row][16 * at.quarter() + 64 * i]);
    };
    const uint4 upper = load(at.quad());
    const uint4 lower = load(at.quad() + 8);
    ptx::mma<T>(scores, {upper.x, lower.x, upper.y, lower.y}, queries[i].x, queries[i].y);
    ptx::mma<T>(more, {upper.z, lower.z, upper.w, lower.w}, queries[i].z, queries[i].w);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) scores[i] += more[i];
}

// From the scores of a tile, as mma leaves them, to its weights and states in shared memory.
template <class T, int kDim>
__device__ __forceinline__ void store_weights(Storage<kDim>& memory, const Place& at,
                                              float (&scores)[4]) {
  const auto across_keys = [](float2 value, auto combine) {
#pragma unroll
    for (int distance = 4; distance < cuda::kWarpSize; distance *= 2) {
      value = {combine(value.x, __shfl_xor_sync(cuda::kAllLanes, value.x, distance)),
               combine(value.y, __shfl_xor_sync(cuda::kAllLanes, value.y, distance))};
    }
    return value;
  };
  const float2 top = across_keys(
      {fmaxf(fmaxf(scores[0], scores[2]), -FLT_MAX), fmaxf(fmaxf(scores[1], scores[3]), -FLT_MAX)},
      [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
  for (int i = 0; i < 4; ++i)
    scores[i] = ptx::ex2_approx_ftz(scores[i] - (i % 2 == 0 ? top.x : top.y));
  memory.weights[at.warp][at.lane] = {
      ptx::movmatrix_trans(cuda::pack_half2<T>(scores[0], scores[1])),
      ptx::movmatrix_trans(cuda::pack_half2<T>(scores[2], scores[3]))};
  const float2 sum = across_keys({scores[0] + scores[2], scores[1] + scores[3]},
                                 [](float a, float b) { return a + b; });
  if (at.quad() == 0) memory.states[at.warp][at.quarter()] = {top.x, top.y, sum.x, sum.y};
}

}  // namespace opkiln::kernels::attention::one_query
