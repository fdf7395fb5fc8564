// Hopper's warpgroup matrix product. All 128 threads of a warpgroup make each call together:
//
//   wgmma_begin(d);  wgmma(d, ...); ...  wgmma_commit();  wgmma_await<0>(d);
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/ptx/async_copy.cuh"

namespace opkiln::kernels::ptx {

inline constexpr int kWarpgroupSize = 128;

// One thread's share of a 64 x 128 float32 result.
struct Fragment {
  static constexpr int kRows = 64;
  static constexpr int kColumns = 128;
  static constexpr int kSize = kRows * kColumns / kWarpgroupSize;

  float values[kSize];

  // Within the 16 rows that each warp has.
  __device__ static int row_of(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
  __device__ static int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
};

// An operand in shared memory, not swizzled: 16-byte pieces along the depth, with the pieces of
// consecutive rows adjacent. One product takes two pieces of each row, `piece_stride` bytes apart.
class Operand {
 public:
  __device__ Operand(const void* shared, uint32_t piece_stride)
      : bits_((shared_address(shared) & 0x3ffff) / 16 | uint64_t{piece_stride / 16} << 16 |
              kEightRows << 32) {}

  __device__ uint64_t descriptor(uint32_t offset_in_bytes) const {
    return bits_ + offset_in_bytes / 16;
  }

 private:
  static constexpr uint64_t kEightRows = 8;  // in units of 16 bytes
  uint64_t bits_;
};

// Keeps the compiler from moving its own accesses to `d` across this point.
__device__ __forceinline__ void pin(Fragment& d) {
#pragma unroll
  for (float& value : d.values) asm volatile("" : "+f"(value)::"memory");
}

// Orders earlier reads and writes of the fragments before the products that follow.
template <class... Fragments>
__device__ __forceinline__ void wgmma_begin(Fragments&... fragments) {
  (pin(fragments), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most the latest kPending groups run. `ready` are the fragments that are then done.
template <int kPending, class... Fragments>
__device__ __forceinline__ void wgmma_await(Fragments&... ready) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(ready), ...);
}

// clang-format off
#define OPKILN_EIGHT(i) \
  "+f"(d.values[i]), "+f"(d.values[i + 1]), "+f"(d.values[i + 2]), "+f"(d.values[i + 3]), \
  "+f"(d.values[i + 4]), "+f"(d.values[i + 5]), "+f"(d.values[i + 6]), "+f"(d.values[i + 7])
#define OPKILN_WGMMA(type) \
  asm volatile( \
      "{ .reg .pred p; setp.ne.u32 p, %66, 0; " \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" \
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, " \
      "%64, %65, p, 1, 1, 0, 0; }" \
      : OPKILN_EIGHT(0), OPKILN_EIGHT(8), OPKILN_EIGHT(16), OPKILN_EIGHT(24), \
        OPKILN_EIGHT(32), OPKILN_EIGHT(40), OPKILN_EIGHT(48), OPKILN_EIGHT(56) \
      : "l"(a), "l"(b), "r"(static_cast<uint32_t>(adds)))
// clang-format on

// Starts d = a * b^T + (adds ? d : 0), for a of 64 x 16 and b of 128 x 16. The sum is truncated.
template <class T>
__device__ __forceinline__ void wgmma(Fragment& d, uint64_t a, uint64_t b, bool adds) {
  if constexpr (std::is_same_v<T, __half>) {
    OPKILN_WGMMA("f16");
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    OPKILN_WGMMA("bf16");
  }
}

#undef OPKILN_WGMMA
#undef OPKILN_EIGHT

// Moves registers between warpgroups. The kernel needs __launch_bounds__(threads, 1), and each role
// must be a branch of one if/else.
template <int kCount>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace opkiln::kernels::ptx
