#pragma once

#include "kernels/cuda/types.cuh"

namespace opkiln::kernels::ptx {

// To global memory. Under a condition, nvcc 13.0 may split cuda::store_pack into four stores.
template <class T>
__device__ __forceinline__ void st_global_v4(T* global, const cuda::Pack<T>& pack) {
  const uint4 words = *reinterpret_cast<const uint4*>(&pack);
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w));
}

}  // namespace opkiln::kernels::ptx
