// Copies part of a packed row to shared memory, whatever the row's alignment.
#pragma once

#include "kernels/core/portability.h"
#include "kernels/cuda/ptx/async_copy.cuh"

namespace opkiln::kernels::gguf {

// How far into its row of shared memory the byte at `first` lands.
template <int kAlignment>
__device__ __forceinline__ int shift_of(const uint8_t* first) {
  return kAlignment == 16 ? 0 : reinterpret_cast<uintptr_t>(first) % 16;
}

// Fills the 16 bytes at `at` of such a row. Only `bytes` from `first` on are read, and zeros follow
// them: a block of zeros has values of zero in every format. The copy may start up to 14 bytes
// before `first`, which never leaves an allocation.
template <int kAlignment>
__device__ __forceinline__ void copy_piece(uint8_t* row, int at, const uint8_t* first, int bytes) {
  const int from = at - shift_of<kAlignment>(first);
  ptx::copy_up_to_16_bytes(row + at, first + from, lesser(greater(bytes - from, 0), 16));
}

}  // namespace opkiln::kernels::gguf
