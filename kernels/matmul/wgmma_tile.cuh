// What a warpgroup does with one stage of panels, for each type: 64 rows of a block's tile.
//
// `add` starts a stage's products. When it returns, those of the stage before have finished, so
// that stage may be refilled. `finish` waits for all, and `at` then reads the result.
#pragma once

#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/matmul/panels.h"

namespace opkiln::kernels::matmul {

// The bytes between the two pieces of one product, and from one product to the next.
inline constexpr int kPieceStride = 16 * kPanelRows;
inline constexpr int kProductStride = 2 * kPieceStride;

// float16 and bfloat16: two panels of b, side by side.
template <class T>
class TileAccumulators {
  static constexpr Format kFormat = format_for(sizeof(T));

 public:
  __device__ __forceinline__ void add(ptx::SmemDescriptor a, ptx::SmemDescriptor b, bool is_first) {
    ptx::wgmma_fence(halves_[0], halves_[1]);
#pragma unroll
    for (int offset = 0; offset < kFormat.plane_bytes(); offset += kProductStride) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ptx::wgmma<T>(halves_[half], a.descriptor(offset),
                      b.descriptor(half * kFormat.step_bytes() + offset), !is_first || offset > 0);
      }
    }
    ptx::wgmma_commit_group();
    ptx::wgmma_wait_group<1>();
  }

  __device__ __forceinline__ void finish() { ptx::wgmma_wait_group<0>(halves_[0], halves_[1]); }
  __device__ __forceinline__ float at(int panel, int i) const { return halves_[panel].values[i]; }

 private:
  ptx::Accumulators halves_[2];
};

// float32: of the nine products of planes, the six that matter to 24 bits.
//
// Tensor cores truncate as they add, which would bias a long sum. So the product of the leading
// planes starts from zero in each stage and is added to an ordinary float32 sum, while the tensor
// cores go on with the five corrections. Those are 256 times smaller, and so is their bias.
template <>
class TileAccumulators<float> {
  static constexpr Format kFormat = format_for(sizeof(float));

 public:
  __device__ __forceinline__ void add(ptx::SmemDescriptor a, ptx::SmemDescriptor b, bool is_first) {
    const auto multiply = [&](ptx::Accumulators& into, int a_plane, int b_plane, bool adds) {
#pragma unroll
      for (int offset = 0; offset < kFormat.plane_bytes(); offset += kProductStride) {
        ptx::wgmma<__nv_bfloat16>(into, a.descriptor(a_plane * kFormat.plane_bytes() + offset),
                                  b.descriptor(b_plane * kFormat.plane_bytes() + offset),
                                  adds || offset > 0);
      }
    };
    ptx::wgmma_fence(leading_);
    multiply(leading_, 0, 0, false);
    ptx::wgmma_commit_group();
    multiply(corrections_, 2, 0, !is_first);
    multiply(corrections_, 0, 2, true);
    multiply(corrections_, 1, 1, true);
    multiply(corrections_, 1, 0, true);
    multiply(corrections_, 0, 1, true);
    ptx::wgmma_commit_group();

    ptx::wgmma_wait_group<1>(leading_);
#pragma unroll
    for (int i = 0; i < ptx::Accumulators::kSize; ++i) sum_.values[i] += leading_.values[i];
  }

  __device__ __forceinline__ void finish() { ptx::wgmma_wait_group<0>(corrections_); }
  __device__ __forceinline__ float at(int /*panel*/, int i) const {
    return sum_.values[i] + corrections_.values[i];
  }

 private:
  ptx::Accumulators sum_ = {};
  ptx::Accumulators leading_;
  ptx::Accumulators corrections_;
};

}  // namespace opkiln::kernels::matmul
