// Lets the tensor cores take bytes as they are, as bfloat16 denormals, which saves an instruction
// for every two weights.
//
// Such a byte is 2^-133 of its value, so a product with it would underflow. Each column of the B
// operand is therefore multiplied by a power of two that takes its largest value near 2^120, and
// its results by the inverse.
#pragma once

#include "kernels/cuda/types.cuh"
#include "kernels/math/bits.h"

namespace opkiln::kernels::gguf {

class XScale {
 public:
  // What `undo` leaves to its caller, since all of it may be past the range of a float.
  static constexpr float kUnit = 0x1p14f;

  // By the whole warp.
  template <int kCount>
  __device__ __forceinline__ void apply(uint2 (&x)[kCount]) {
    const auto pair = [](uint32_t & bits) -> auto& {
      return reinterpret_cast<__nv_bfloat162&>(bits);
    };
    __nv_bfloat162 tops[2] = {};
#pragma unroll
    for (uint2& four : x) {
      tops[0] = __hmax2(tops[0], __habs2(pair(four.x)));
      tops[1] = __hmax2(tops[1], __habs2(pair(four.y)));
    }
    tops[0] = __hmax2(tops[0], tops[1]);
    int exponent = __bfloat16_as_ushort(__hmax(tops[0].x, tops[0].y)) >> 7;
    exponent = max(exponent, __shfl_xor_sync(cuda::kAllLanes, exponent, 1));
    exponent = max(exponent, __shfl_xor_sync(cuda::kAllLanes, exponent, 2));
    const int shift = min(127 + 120 - exponent, 127);
    uint32_t factor = (127 + shift) * 0x800080;
#pragma unroll
    for (uint2& four : x) {
      pair(four.x) = __hmul2(pair(four.x), pair(factor));
      pair(four.y) = __hmul2(pair(four.y), pair(factor));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int of_column = __shfl_sync(cuda::kAllLanes, shift, threadIdx.x % 4 * 8 + 4 * i);
      inverses_[i] = math::power_of_two(133 - 14 - of_column);
    }
  }

  // For results that are laid out as mma's.
  __device__ __forceinline__ void undo(float (&results)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) results[i] *= inverses_[i % 2];
  }

 private:
  float inverses_[2];
};

}  // namespace opkiln::kernels::gguf
