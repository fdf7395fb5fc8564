// Hopper's bulk copy engine.
#pragma once

#include <cstdint>

namespace opkiln::kernels::ptx {

// Asks for a range to be brought into L2. Address and size are multiples of 16.
__device__ __forceinline__ void prefetch_to_l2(const void* global, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

}  // namespace opkiln::kernels::ptx
