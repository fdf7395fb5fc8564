// Moves tiles of a float32 factor through registers into shared memory, as [depth][row].
//
// A thread takes quads: four elements along whichever dimension is the more contiguous. A quad is
// one load where the factor is aligned, and four guarded ones otherwise or across an edge.
#pragma once

#include "kernels/cuda/types.cuh"
#include "kernels/matmul/matmul.h"

namespace opkiln::kernels::matmul {

template <int kRows, int kDepth, int kThreads, bool kAlongDepth>
class TileLoader {
  static constexpr int kQuads = kRows * kDepth / 4 / kThreads;
  static constexpr int kQuadsInLine = (kAlongDepth ? kDepth : kRows) / 4;
  // A thread's quads are so many lines apart.
  static constexpr int kLineStep = kThreads / kQuadsInLine;
  static_assert(kQuads * 4 * kThreads == kRows * kDepth && kThreads % kQuadsInLine == 0);

 public:
  // The padding spreads a quad that is stored across depths over the banks.
  using Shared = float[kDepth][kRows + 4];

  // The tile starts at `first_row` and `first_depth`, and the factor has `rows` rows from there on.
  __device__ TileLoader(const Factor& factor, int64_t batch, int64_t first_row, int64_t rows,
                        int64_t first_depth)
      : factor_(factor), rows_(static_cast<int>(lesser<int64_t>(rows, kRows))) {
    const float* corner = static_cast<const float*>(factor.data) + batch * factor.batch_stride +
                          first_row * factor.row_stride + first_depth * factor.depth_stride;
    is_aligned_ = along_stride() == 1 && line_stride() % 4 == 0 && cuda::is_pack_aligned(corner);
    next_ = corner + line() * line_stride() + along() * along_stride();
  }

  // Starts loading the next tile, of which `depth` exists.
  __device__ __forceinline__ void fetch(int depth) {
    const int lines = (kAlongDepth ? rows_ : depth) - line();
    const int length = (kAlongDepth ? depth : rows_) - along();
    const auto quad = [&](int i) { return next_ + i * kLineStep * line_stride(); };
    if (is_aligned_ && rows_ == kRows && depth == kDepth) {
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
    next_ += kDepth * factor_.depth_stride;
  }

  __device__ __forceinline__ void store(Shared& tile) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if constexpr (kAlongDepth) {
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
  __device__ int64_t line_stride() const {
    return kAlongDepth ? factor_.row_stride : factor_.depth_stride;
  }
  __device__ int64_t along_stride() const {
    return kAlongDepth ? factor_.depth_stride : factor_.row_stride;
  }

  const Factor& factor_;
  const float* next_;
  int rows_;
  bool is_aligned_;
  cuda::Pack<float> quads_[kQuads];
};

}  // namespace opkiln::kernels::matmul
