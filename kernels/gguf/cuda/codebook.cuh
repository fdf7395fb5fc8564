// The IQ formats' codebooks on the device.
#pragma once

#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/gguf/formats/codebook.h"

namespace opkiln::kernels::gguf {

template <HasCodebook Format>
__device__ __align__(16) const
    typename decltype(Format::kCodebook)::Entries kDeviceEntries = kEntries<Format>;

// Null for a format that has none.
template <class Format>
__device__ __forceinline__ const uint8_t* global_codebook() {
  if constexpr (HasCodebook<Format>) {
    return reinterpret_cast<const uint8_t*>(&kDeviceEntries<Format>);
  }
  return nullptr;
}

// By the block's first `threads`, in whole warps. It may come before pdl_wait().
template <class Format>
__device__ __forceinline__ void copy_codebook(uint8_t* shared, int threads) {
  if constexpr (HasCodebook<Format>) {
#pragma unroll 1
    for (int at = 16 * threadIdx.x; at < kCodebookBytes<Format>; at += 16 * threads)
      ptx::cp_async(shared + at, global_codebook<Format>() + at, 16);
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
    ptx::bar_sync(threads);
  }
}

}  // namespace opkiln::kernels::gguf
