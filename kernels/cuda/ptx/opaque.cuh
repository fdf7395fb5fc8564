#pragma once

#include <cstdint>

namespace opkiln::kernels::ptx {

// Emits nothing. The compiler must keep the pointer, since it can no longer compute it anew.
template <class T>
__device__ __forceinline__ void make_opaque(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// The same for a value, whose computation then cannot sink into a branch that follows.
__device__ __forceinline__ void make_opaque(float& value) { asm volatile("" : "+f"(value)); }
__device__ __forceinline__ void make_opaque(uint32_t& value) { asm volatile("" : "+r"(value)); }

}  // namespace opkiln::kernels::ptx
