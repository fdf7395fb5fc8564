// Barriers in shared memory. They count arrivals, and from sm_90 on the bytes of TMA copies too.
#pragma once

#include <cstdint>

#include "kernels/cuda/ptx/cp_async.cuh"

namespace opkiln::kernels::ptx {

// A phase ends when all arrivals have come and all expected bytes have landed. Then the next
// begins.
class Mbarrier {
 public:
  // Follow with fence_proxy_async() and a block barrier.
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives once this thread's asynchronous copies so far have landed.
  __device__ void cp_async_arrive() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  __device__ void arrive_expect_tx(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity. On a new barrier, parity 1 has already ended.
  __device__ void wait(uint32_t parity) {
    uint32_t has_ended;
    do {
      asm volatile(
#if __CUDA_ARCH__ >= 900
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
#else
          "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
#endif
          "selp.u32 %0, 1, 0, p; }"
          : "=r"(has_ended)
          : "r"(address()), "r"(parity)
          : "memory");
    } while (has_ended == 0);
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Makes the ordinary writes to shared memory that this thread has seen visible to wgmma and TMA.
__device__ __forceinline__ void fence_proxy_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

}  // namespace opkiln::kernels::ptx
