// cp.async: copies from global to shared memory that bypass registers (sm_80 and later).
#pragma once

#include <cstdint>

namespace opkiln::kernels::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Tells L2 whether the lines that a copy brings in will be wanted again.
__device__ __forceinline__ uint64_t createpolicy(bool is_last_use) {
  uint64_t policy;
  if (is_last_use) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// The same pointer, in which ptxas can no longer find a uniform part. By a whole warp. For sm_100
// and later it sees through a shuffle of the address alone.
__device__ __forceinline__ uint8_t* non_uniform(uint8_t* shared) {
  const uint32_t address =
      __shfl_xor_sync(~0u, shared_address(shared) + threadIdx.x, 1) - (threadIdx.x ^ 1);
  return static_cast<uint8_t*>(__cvta_shared_to_generic(address));
}

// Both addresses are multiples of 16. Where the shared one is a thread part plus a uniform part,
// ptxas 13.0 may encode this as an illegal instruction (`[R+UR0], desc[UR1]` in the disassembly).
// non_uniform() prevents it.
__device__ __forceinline__ void cp_async_cache_hint(void* shared, const void* global,
                                                    uint64_t policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
      "l"(global), "l"(policy)
      : "memory");
}

// The same with a predicate. The compiler would make a run of these into nested branches.
__device__ __forceinline__ void cp_async_cache_hint_if(bool copies, void* shared,
                                                       const void* global, uint64_t policy) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; "
      "@p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %3; }" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(static_cast<uint32_t>(copies)), "l"(policy)
      : "memory");
}

// Reads only the first `bytes`, from 0 to 16, and fills up with zeros.
__device__ __forceinline__ void cp_async(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes)
               : "memory");
}

// Reads nothing if `clears`, and writes zeros.
__device__ __forceinline__ void cp_async_zfill(void* shared, const void* global, bool clears) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(static_cast<uint32_t>(clears))
      : "memory");
}

// The same with a policy, for which cp_async_cache_hint's warning holds.
__device__ __forceinline__ void cp_async_zfill(void* shared, const void* global, bool clears,
                                               uint64_t policy) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; "
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(static_cast<uint32_t>(clears)), "l"(policy)
      : "memory");
}

// Prefetching is safe even before the previous kernel has ended, since its writes go through L2
// too.
__device__ __forceinline__ void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Unlike that, this must wait for the data's writer.
__device__ __forceinline__ void prefetch_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global) : "memory");
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void cp_async_commit_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most the latest kPending groups are unfinished.
template <int kPending>
__device__ __forceinline__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The same for a run-time count, from 0 to 3.
__device__ __forceinline__ void cp_async_wait_group(int pending) {
  cp_async_wait_group<3>();
  if (pending < 3) cp_async_wait_group<2>();
  if (pending < 2) cp_async_wait_group<1>();
  if (pending < 1) cp_async_wait_group<0>();
}

}  // namespace opkiln::kernels::ptx
