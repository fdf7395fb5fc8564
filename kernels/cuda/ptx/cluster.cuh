// Thread block clusters and distributed shared memory, on sm_90 and later. Code for earlier cards
// may hold these calls, but must not reach them.
#pragma once

#include <cstdint>

namespace opkiln::kernels::ptx {

// A cluster barrier after which every block sees what the others wrote to their *own* shared
// memory. cluster.sync() also orders global memory, and pays for that with a device-wide fence.
// All threads of a warp must call it together.
__device__ __forceinline__ void barrier_cluster_sync() {
  __syncwarp();
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed.aligned;\n"
      "barrier.cluster.wait.acquire.aligned;\n" ::
          : "memory");
#endif
}

// The same barrier with no fence, in two halves.
__device__ __forceinline__ void barrier_cluster_arrive() {
  __syncwarp();
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
}

__device__ __forceinline__ void barrier_cluster_wait() {
  __syncwarp();
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

__device__ __forceinline__ void barrier_cluster_sync_relaxed() {
  barrier_cluster_arrive();
  barrier_cluster_wait();
}

// The address that `shared` has in another block of the cluster. Volatile, or the compiler works
// out all members' addresses ahead of a loop that seldom runs, and spills to keep them.
template <class T>
__device__ __forceinline__ const T* mapa(int block, const T* shared) {
  const T* mapped = shared;
#if __CUDA_ARCH__ >= 900
  asm volatile("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(shared), "r"(block));
#endif
  return mapped;
}

// The same for an address of shared memory.
__device__ __forceinline__ uint32_t mapa_shared(int block, uint32_t address) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
#endif
  return address;
}

// Lets other blocks use the mbarriers that this thread has set up, after a cluster barrier.
__device__ __forceinline__ void fence_mbarrier_init() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

// Stores to a block's shared memory, and counts the bytes toward one of its mbarriers.
__device__ __forceinline__ void st_async(uint32_t address, float4 values, uint32_t mbarrier) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(mbarrier)
      : "memory");
#endif
}

}  // namespace opkiln::kernels::ptx
