// The layout in shared memory that ldmatrix, wgmma and TMA all handle without bank
// conflicts: rows of 128 bytes, whose 16-byte pieces are permuted by the row's number. A
// shared-memory tile of such rows starts at a multiple of 1,024 bytes.
#pragma once

namespace opkiln::kernels::cuda {

inline constexpr int kSmemTileColumns = 64;  // of 16-bit values
inline constexpr int kSmemTileRowBytes = 128;
inline constexpr int kSmemTileAlignment = 1024;

__device__ __forceinline__ int swizzled(int row, int piece) {
  return row * kSmemTileRowBytes + ((piece ^ row) & 7) * 16;
}

}  // namespace opkiln::kernels::cuda
