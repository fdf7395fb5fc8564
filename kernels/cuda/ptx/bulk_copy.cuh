// Hopper's bulk copy engine.
#pragma once

#include <cstdint>

#include "kernels/cuda/ptx/mbarrier.cuh"

namespace opkiln::kernels::ptx {

// One thread starts the copy, and its bytes count toward `done`. Addresses and size are multiples
// of 16.
__device__ __forceinline__ void bulk_copy(void* shared, const void* global, uint32_t bytes,
                                          Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(done.address())
      : "memory");
}

}  // namespace opkiln::kernels::ptx
