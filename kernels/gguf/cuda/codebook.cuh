// The IQ formats' codebooks on the device.
#pragma once

#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/gguf/cuda/reader.cuh"

namespace opkiln::kernels::gguf {

template <HasCodebook Format>
__device__ __align__(16) const
    typename decltype(Format::kCodebook)::Entries kDeviceEntries = kEntries<Format>;

template <class Format>
__device__ __forceinline__ CodebookCopies global_codebook(unsigned quarter) {
  if constexpr (HasCodebook<Format>) {
    constexpr unsigned kSize = sizeof(kDeviceEntries<Format>[0]);
    return {reinterpret_cast<const uint8_t*>(&kDeviceEntries<Format>), kSize, 4 * quarter % kSize};
  }
  return {};
}

// Fills shared memory with each entry `1 << copies_log2` times in a row. A warp's lookups meet in a
// bank three at a time with one copy, and never once the copies of an entry span all banks.
//
// By the block's first `threads`, in whole warps. It may come before pdl_wait().
template <class Format>
__device__ __forceinline__ CodebookCopies copy_codebook(uint8_t* shared, int copies_log2,
                                                        int threads) {
  if constexpr (HasCodebook<Format>) {
    using Entry = typename decltype(Format::kCodebook)::Entry;
    constexpr int kInFlight = 8;
    const int count = kCodebookBytes<Format> / 8 << copies_log2;
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kInFlight * threads) {
      Entry entries[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned place = min(first + i * threads, count - 1) * (8 / sizeof(Entry));
        entries[i] = kDeviceEntries<Format>[place >> copies_log2];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint64_t both = sizeof(Entry) == 8 ? entries[i] : entries[i] * 0x100000001;
        if (first + i * threads < count)
          reinterpret_cast<uint64_t*>(shared)[first + i * threads] = both;
      }
    }
    ptx::bar_sync(threads);
    const unsigned stride = sizeof(Entry) << copies_log2;
    return {shared, stride, 4 * threadIdx.x & (stride - 1)};
  }
  return {};
}

}  // namespace opkiln::kernels::gguf
