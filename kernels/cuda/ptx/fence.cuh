#pragma once

namespace opkiln::kernels::ptx {

// Keeps old copies in L1 from serving later loads. __threadfence() would also wait for the SM's
// copies that are on their way. It does nothing before sm_90, where no kernel starts early.
__device__ __forceinline__ void fence_acquire_gpu() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

}  // namespace opkiln::kernels::ptx
