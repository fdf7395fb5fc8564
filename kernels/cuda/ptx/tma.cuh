// Copies by the Tensor Memory Accelerator (TMA), on sm_90 and later.
//
// Their destination is `shared::cta`. For `shared::cluster`, sm_120 calls a slow routine of the
// driver, which also reserves gigabytes of memory for stacks.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/cuda/ptx/mbarrier.cuh"

namespace opkiln::kernels::ptx {

// One thread starts the copy, and its bytes count toward `done`. Addresses and size are multiples
// of 16.
__device__ __forceinline__ void cp_async_bulk(void* shared, const void* global, uint32_t bytes,
                                              Mbarrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(bytes), "r"(done.address())
      : "memory");
}

// The same, with a createpolicy.
__device__ __forceinline__ void cp_async_bulk(void* shared, const void* global, uint32_t bytes,
                                              Mbarrier& done, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(done.address()), "l"(policy)
      : "memory");
}

// Has L2 fetch what the same copy would read.
__device__ __forceinline__ void cp_async_bulk_prefetch(const void* global, uint32_t bytes,
                                                       uint64_t policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(global),
               "r"(bytes), "l"(policy));
}

__device__ __forceinline__ void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies a box of the tensor that cuda/tensor_map.h describes. The whole box counts toward `done`,
// and is zero outside the tensor. `map` is a __grid_constant__ parameter.
__device__ __forceinline__ void cp_async_bulk_tensor_2d(void* shared, const CUtensorMap& map,
                                                        int column, int row, Mbarrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [%0], "
      "[%1, {%2, %3}], [%4];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(column), "r"(row), "r"(done.address())
      : "memory");
}

}  // namespace opkiln::kernels::ptx
