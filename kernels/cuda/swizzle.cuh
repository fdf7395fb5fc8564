// The 128-byte swizzle, which ldmatrix, wgmma and TMA all handle without bank conflicts. A
// shared-memory tile has rows of 128 bytes, and starts at a multiple of 1,024. The 16-byte piece p
// of row r lies in place p ^ (r % 8):
//
//   place   0 1 2 3 4 5 6 7
//   row 0   0 1 2 3 4 5 6 7
//   row 1   1 0 3 2 5 4 7 6
//   row 2   2 3 0 1 6 7 4 5
//   ...
//   row 7   7 6 5 4 3 2 1 0
#pragma once

namespace opkiln::kernels::cuda {

inline constexpr int kSmemTileColumns = 64;  // of 16-bit values
inline constexpr int kSmemTileRowBytes = 128;
inline constexpr int kSmemTileAlignment = 1024;

__device__ __forceinline__ int swizzled(int row, int piece) {
  return row * kSmemTileRowBytes + ((piece ^ row) & 7) * 16;
}

}  // namespace opkiln::kernels::cuda
