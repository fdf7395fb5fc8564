#pragma once

namespace opkiln::kernels::ptx {

// Emits nothing. The compiler must keep the pointer, since it can no longer compute it anew.
template <class T>
__device__ __forceinline__ void make_opaque(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

}  // namespace opkiln::kernels::ptx
