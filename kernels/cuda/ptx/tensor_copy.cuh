// Hopper's copies of boxes out of a tensor. cuda/tensor_map.h describes the tensor.
#pragma once

#include <cuda.h>

#include "kernels/cuda/ptx/mbarrier.cuh"

namespace opkiln::kernels::ptx {

// One thread starts the copy. The whole box counts toward `done`, and is zero outside the tensor.
// `map` is a __grid_constant__ parameter.
__device__ __forceinline__ void cp_async_bulk_tensor_2d(void* shared, const CUtensorMap& map,
                                                        int column, int row, Mbarrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
      "[%1, {%2, %3}], [%4];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(column), "r"(row), "r"(done.address())
      : "memory");
}

}  // namespace opkiln::kernels::ptx
