// Copies part of a packed row to shared memory, whatever the row's alignment.
#pragma once

#include "kernels/core/portability.h"
#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {

template <class Format>
inline constexpr int kKTileBytes = kTileK / Format::kValues* Format::kBytes;

// How far into its row of shared memory the byte at `first` lands.
template <int kAlignment>
__device__ __forceinline__ int shift_of(const uint8_t* first) {
  return kAlignment == 16 ? 0 : reinterpret_cast<uintptr_t>(first) % 16;
}

template <class Format>
OPKILN_HOST_DEVICE const uint8_t* end_of(const Weight& weight) {
  return weight.data + (weight.rows - 1) * weight.row_stride +
         uint64_t(weight.columns) / Format::kValues * Format::kBytes;
}

// Eight lanes share a row, and each takes the same 16 bytes of every cache line. Copies that
// straddle two lines would cost the GEMV up to 8%.
inline constexpr int kRowLanes = 8;
inline constexpr int kPieceStride = 16 * kRowLanes;

__device__ __forceinline__ int place_in_line() { return threadIdx.x % kRowLanes * 16; }
// Counts from `from`, a multiple of 16, and is negative where this lane's piece lies before that.
__device__ __forceinline__ int first_own_piece(const uint8_t* from) {
  return place_in_line() - int(reinterpret_cast<uintptr_t>(from) % kPieceStride);
}

// Copies this lane's pieces, from `own` on, that start within the row's `bytes`. `to` is
// non_uniform(). A branch costs several copies' time, so kBatchBytes of the row take none.
template <int kBatchBytes = 9 * kPieceStride>
__device__ __forceinline__ void copy_own_pieces(uint8_t* to, const uint8_t* from, int own,
                                                int bytes, uint64_t policy) {
  static_assert(kBatchBytes % kPieceStride == 0);
  to += own, from += own;
  ptx::cp_async_cache_hint_if(unsigned(own) < unsigned(bytes), to, from, policy);
#pragma unroll 1
  for (bytes -= own; bytes > kPieceStride;
       bytes -= kBatchBytes, to += kBatchBytes, from += kBatchBytes) {
#pragma unroll
    for (int at = kPieceStride; at <= kBatchBytes; at += kPieceStride)
      ptx::cp_async_cache_hint_if(at < bytes, to + at, from + at, policy);
  }
}

// Fills the 16 bytes at `at` of such a row. Only `bytes` from `first` on are read, and zeros follow
// them: a block of zeros has values of zero in every format. The copy may start up to 15 bytes
// before `first`, which never leaves an allocation. `end` is that of the whole tensor.
template <int kAlignment>
__device__ __forceinline__ void copy_piece(uint8_t* row, int at, const uint8_t* first, int bytes,
                                           const uint8_t* end) {
  const int from = at - shift_of<kAlignment>(first);
  const int size = min(max(bytes - from, 0), 16);
  if (kAlignment == 16 || size % 16 == 0 || first + from + 32 <= end) {
    ptx::cp_async(row + at, first + from, size);
  } else {
    // compute-sanitizer can flag a shortened copy near a tensor's end, so the tail goes by hand.
#pragma unroll 1
    for (int i = 0; i < 16; ++i) row[at + i] = i < size ? first[from + i] : 0;
    __threadfence_block();  // The caller reports only the asynchronous copies as done.
  }
}

}  // namespace opkiln::kernels::gguf
