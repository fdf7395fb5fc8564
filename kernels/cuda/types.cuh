// CUDA's element types, and 16-byte groups of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/core/dtype.h"
#include "kernels/core/portability.h"

namespace opkiln::kernels::cuda {

using Floats = FloatTypes<__half, __nv_bfloat16>;

template <DType kDType>
using TypeOf =
    std::conditional_t<kDType == DType::kFloat32, float,
                       std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>>;

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

// As many elements as the widest memory instruction moves.
template <class T>
struct alignas(16) Pack {
  static constexpr int kSize = 16 / sizeof(T);
  T values[kSize];
};

OPKILN_HOST_DEVICE bool is_pack_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

// The detour through uint4 keeps the compiler from splitting a pack of 16-bit values.
template <class T>
__device__ __forceinline__ Pack<T> load_pack(const T* address) {
  Pack<T> pack;
  *reinterpret_cast<uint4*>(&pack) = *reinterpret_cast<const uint4*>(address);
  return pack;
}

template <class T>
__device__ __forceinline__ void store_pack(T* address, const Pack<T>& pack) {
  *reinterpret_cast<uint4*>(address) = *reinterpret_cast<const uint4*>(&pack);
}

// Two 16-bit values in one register, the first in the low half.
template <class T>
using Half2 = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

template <class T>
__device__ __forceinline__ uint32_t pack_half2(float first, float second) {
  Half2<T> pair;
  if constexpr (std::is_same_v<T, __half>) {
    pair = __floats2half2_rn(first, second);
  } else {
    pair = __floats2bfloat162_rn(first, second);
  }
  return reinterpret_cast<uint32_t&>(pair);
}

// Rounds 16-bit values in pairs, which takes half the conversions.
template <class T>
__device__ __forceinline__ Pack<T> narrow(const Compute<T> (&values)[Pack<T>::kSize]) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; i += 2) {
    if constexpr (sizeof(T) == 2) {
      reinterpret_cast<uint32_t&>(pack.values[i]) = pack_half2<T>(values[i], values[i + 1]);
    } else {
      pack.values[i] = values[i];
      pack.values[i + 1] = values[i + 1];
    }
  }
  return pack;
}

}  // namespace opkiln::kernels::cuda
