// Conversions from and to float8 (e4m3).
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/types.cuh"

namespace opkiln::kernels::cuda {

// Of a value within the range, or NaN.
__device__ __forceinline__ uint8_t to_float8(float value) {
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
}

// The two values in the low or the high half of a word.
__device__ __forceinline__ __half2 from_float8(uint32_t four, bool is_high) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_fp8x2_to_halfraw2(four >> 16 * is_high, __NV_E4M3);
#else
  // In a float16's place the bits are 256 times too small. Only NaN's, which give 480, overflow.
  const uint32_t tops = __byte_perm(four, 0, is_high ? 0x3424 : 0x1404);
  const uint32_t bits = (tops & 0x80008000) | (tops >> 1 & 0x3f803f80);
  const __half2 values = __hmul2(reinterpret_cast<const __half2&>(bits), __float2half2_rn(256));
  return __hfma2(__hmul2_rn(values, __float2half2_rn(140)), __float2half2_rn(0), values);
#endif
}

// From as many bytes as the pack has values. Every type holds them exactly.
template <class T>
__device__ __forceinline__ Pack<T> pack_from_float8(const uint32_t* words) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; i += 2) {
    const __half2 pair = from_float8(words[i / 4], i % 4 != 0);
    if constexpr (std::is_same_v<T, __half>) {
      reinterpret_cast<__half2&>(pack.values[i]) = pair;
    } else if constexpr (sizeof(T) == 2) {
      reinterpret_cast<uint32_t&>(pack.values[i]) = pack_half2<T>(pair.x, pair.y);
    } else {
      pack.values[i] = pair.x;
      pack.values[i + 1] = pair.y;
    }
  }
  return pack;
}

}  // namespace opkiln::kernels::cuda
