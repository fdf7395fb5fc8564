#pragma once

namespace opkiln::kernels::ptx {

// A cluster barrier after which every block sees what the others wrote to their *own* shared
// memory. cluster.sync() also orders global memory, and pays for that with a device-wide fence.
__device__ __forceinline__ void sync_cluster_shared() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed;\n"
      "barrier.cluster.wait.acquire;\n" ::
          : "memory");
}

}  // namespace opkiln::kernels::ptx
