// Moves tiles of a float32 operand through registers into shared memory, as [K][row].
//
// A thread takes quads: four elements along whichever dimension is the more contiguous. A quad is
// one load where the operand is aligned, and four guarded ones otherwise or across an edge.
#pragma once

#include "kernels/cuda/types.cuh"
#include "kernels/matmul/matmul.h"

namespace opkiln::kernels::matmul {

template <int kRows, int kTileK, int kThreads, bool kAlongK>
class TileLoader {
  static constexpr int kQuads = kRows * kTileK / 4 / kThreads;
  static constexpr int kQuadsInLine = (kAlongK ? kTileK : kRows) / 4;
  // A thread's quads are so many lines apart.
  static constexpr int kLineStep = kThreads / kQuadsInLine;
  static_assert(kQuads * 4 * kThreads == kRows * kTileK && kThreads % kQuadsInLine == 0);

 public:
  // The padding spreads a quad that is stored across K over the banks.
  using Shared = float[kTileK][kRows + 4];

  // The tile starts at `first_row` and `first_k`, and the operand has `rows` rows from there on.
  __device__ TileLoader(const Operand& operand, int64_t batch, int64_t first_row, int64_t rows,
                        int64_t first_k)
      : factor_(operand), rows_(static_cast<int>(min<int64_t>(rows, kRows))) {
    const float* corner = static_cast<const float*>(operand.data) + batch * operand.batch_stride +
                          first_row * operand.row_stride + first_k * operand.k_stride;
    is_aligned_ = along_stride() == 1 && line_stride() % 4 == 0 && cuda::is_pack_aligned(corner);
    next_ = corner + line() * line_stride() + along() * along_stride();
  }

  // Starts loading the next tile, of which `kk` values along K exist.
  __device__ __forceinline__ void fetch(int kk) {
    const int lines = (kAlongK ? rows_ : kk) - line();
    const int length = (kAlongK ? kk : rows_) - along();
    const auto quad = [&](int i) { return next_ + i * kLineStep * line_stride(); };
    if (is_aligned_ && rows_ == kRows && kk == kTileK) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) quads_[i] = cuda::load_pack(quad(i));
    } else if (is_aligned_ && (length >= 4 || length <= 0)) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        quads_[i] =
            i * kLineStep < lines && length > 0 ? cuda::load_pack(quad(i)) : cuda::Pack<float>{};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          quads_[i].values[j] =
              i * kLineStep < lines && j < length ? quad(i)[j * along_stride()] : 0.0f;
        }
      }
    }
    next_ += kTileK * factor_.k_stride;
  }

  __device__ __forceinline__ void store(Shared& tile) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if constexpr (kAlongK) {
#pragma unroll
        for (int j = 0; j < 4; ++j) tile[along() + j][line() + i * kLineStep] = quads_[i].values[j];
      } else {
        cuda::store_pack(&tile[line() + i * kLineStep][along()], quads_[i]);
      }
    }
  }

 private:
  __device__ static int line() { return threadIdx.x / kQuadsInLine; }
  __device__ static int along() { return threadIdx.x % kQuadsInLine * 4; }
  __device__ int64_t line_stride() const { return kAlongK ? factor_.row_stride : factor_.k_stride; }
  __device__ int64_t along_stride() const {
    return kAlongK ? factor_.k_stride : factor_.row_stride;
  }

  const Operand& factor_;
  const float* next_;
  int rows_;
  bool is_aligned_;
  cuda::Pack<float> quads_[kQuads];
};

}  // namespace opkiln::kernels::matmul
