// The layout in shared memory that ldmatrix, wgmma and the copy engine all handle without bank
// conflicts: rows of 128 bytes, whose 16-byte pieces are permuted by the row's number. A slab of
// such rows starts at a multiple of 1,024 bytes.
#pragma once

namespace opkiln::kernels::cuda {

inline constexpr int kSlabColumns = 64;  // of 16-bit values
inline constexpr int kSlabRowBytes = 128;
inline constexpr int kSlabAlignment = 1024;

__device__ __forceinline__ int swizzled(int row, int piece) {
  return row * kSlabRowBytes + ((piece ^ row) & 7) * 16;
}

}  // namespace opkiln::kernels::cuda
