// For warp-specialized kernels.
#pragma once

#include <cstdint>

namespace opkiln::kernels::ptx {

// The shuffle tells the compiler that all lanes agree, so that it may use uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(0xffffffffu, value, 0); }
__device__ __forceinline__ int uniform_warp_index() { return uniform(threadIdx.x / 32); }

// True in one lane of a converged warp. After a test of the lane's number instead, the compiler
// would put a loop over the lanes around each TMA copy.
__device__ __forceinline__ bool elect_sync() {
#if __CUDA_ARCH__ >= 900
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
#else
  return threadIdx.x % 32 == 0;
#endif
}

// A named barrier for some of a block's threads, in whole warps. Number 0 belongs to
// __syncthreads().
__device__ __forceinline__ void bar_sync(int threads, int barrier = 1) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts toward such a barrier without waiting at it.
__device__ __forceinline__ void bar_arrive(int threads, int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace opkiln::kernels::ptx
