// wgmma, the warpgroup matrix product of sm_90a. All 128 threads of a warpgroup make each call
// together:
//
//   wgmma_fence(d);  wgmma(d, ...); ...  wgmma_commit_group();  wgmma_wait_group<0>(d);
#pragma once

#include <cstdint>

#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/cuda/ptx/mma.cuh"

namespace opkiln::kernels::ptx {

inline constexpr int kWarpgroupSize = 128;

// One thread's accumulators for a result of 64 rows. A warp's part is a row of mma results.
template <int kWidth>
struct AccumulatorsOf {
  static_assert(kWidth == 32 || kWidth == 64 || kWidth == 128 || kWidth == 256);
  static constexpr int kRows = 64;
  static constexpr int kColumns = kWidth;
  static constexpr int kSize = kRows * kColumns / kWarpgroupSize;

  float values[kSize];

  // Within the 16 rows that each warp has.
  __device__ static int row_of(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
  __device__ static int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
};

using Accumulators = AccumulatorsOf<128>;

// An operand in shared memory.
class SmemDescriptor {
 public:
  // Not swizzled: 16-byte pieces along K, with the pieces of consecutive rows adjacent. One
  // product takes two pieces of each row, `piece_stride` bytes apart.
  __device__ SmemDescriptor(const void* shared, uint32_t piece_stride)
      : bits_((shared_address(shared) & 0x3ffff) / 16 | uint64_t{piece_stride / 16} << 16 |
              kEightRows << 32) {}

  // A shared-memory tile of cuda/swizzle.cuh, K-major.
  __device__ static SmemDescriptor smem_tile(const void* shared) { return swizzled(shared, 16); }

  // Shared-memory tiles `smem_tile_bytes` apart, with K across their rows. For a product
  // with kTransposes.
  __device__ static SmemDescriptor transposed_smem_tiles(const void* shared,
                                                         uint32_t smem_tile_bytes) {
    return swizzled(shared, smem_tile_bytes);
  }

  __device__ uint64_t descriptor(uint32_t offset_in_bytes) const {
    return bits_ + offset_in_bytes / 16;
  }

 private:
  __device__ static SmemDescriptor swizzled(const void* shared, uint32_t stride) {
    SmemDescriptor operand(shared, stride);
    operand.bits_ += 7 * kEightRows << 32 | kSwizzled;
    return operand;
  }

  static constexpr uint64_t kEightRows = 8;  // in units of 16 bytes
  static constexpr uint64_t kSwizzled = uint64_t{1} << 62;
  uint64_t bits_;
};

// Keeps the compiler from moving its own accesses to `d` across this point.
template <int kWidth>
__device__ __forceinline__ void fence_registers(AccumulatorsOf<kWidth>& d) {
#pragma unroll
  for (int i = 0; i < d.kSize; ++i) asm volatile("" : "+f"(d.values[i])::"memory");
}

template <int kCount>
__device__ __forceinline__ void fence_registers(uint32_t (&a_operands)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+r"(a_operands[i / 4][i % 4])::"memory");
}

// Orders earlier reads and writes of the fragments before the products that follow.
template <class... Registers>
__device__ __forceinline__ void wgmma_fence(Registers&... registers) {
  (fence_registers(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most the latest kPending groups run. `ready` are the fragments that are then done.
template <int kPending, class... Registers>
__device__ __forceinline__ void wgmma_wait_group(Registers&... ready) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (fence_registers(ready), ...);
}

// clang-format off
#define OPKILN_EIGHT(i) \
  "+f"(d.values[i]), "+f"(d.values[i + 1]), "+f"(d.values[i + 2]), "+f"(d.values[i + 3]), \
  "+f"(d.values[i + 4]), "+f"(d.values[i + 5]), "+f"(d.values[i + 6]), "+f"(d.values[i + 7])
#define OPKILN_32(i) OPKILN_EIGHT(i), OPKILN_EIGHT(i + 8), OPKILN_EIGHT(i + 16), OPKILN_EIGHT(i + 24)
#define OPKILN_FIRST_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPKILN_FIRST_64 OPKILN_FIRST_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// Starts d = a * b^T + (adds ? d : 0), for a of 64 x 16 and b of kWidth x 16. The sum is truncated.
template <class T, int kWidth>
__device__ __forceinline__ void wgmma(AccumulatorsOf<kWidth>& d, uint64_t a, uint64_t b, bool adds) {
  if constexpr (kWidth == 32) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %18, 0; "
        "wgmma.mma_async.sync.aligned.m64n32k16.f32.%19.%19 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
        "%16, %17, p, 1, 1, 0, 0; }"
        : OPKILN_EIGHT(0), OPKILN_EIGHT(8)
        : "l"(a), "l"(b), "r"(static_cast<uint32_t>(adds)), "C"(TypeName<T>::kText));
  } else if constexpr (kWidth == 64) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %34, 0; "
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.%35.%35 {" OPKILN_FIRST_32 "}, "
        "%32, %33, p, 1, 1, 0, 0; }"
        : OPKILN_32(0)
        : "l"(a), "l"(b), "r"(static_cast<uint32_t>(adds)), "C"(TypeName<T>::kText));
  } else {
    static_assert(kWidth == 128);
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %66, 0; "
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.%67.%67 {" OPKILN_FIRST_64 "}, "
        "%64, %65, p, 1, 1, 0, 0; }"
        : OPKILN_32(0), OPKILN_32(32)
        : "l"(a), "l"(b), "r"(static_cast<uint32_t>(adds)), "C"(TypeName<T>::kText));
  }
}

// Starts d += a * b^T, with each warp's 16 rows of a in registers as mma takes them. They must stay
// unchanged until the product is done. With kTransposes it is a * b, for b of 16 x kWidth.
template <class T, bool kTransposes = false, int kWidth>
__device__ __forceinline__ void wgmma(AccumulatorsOf<kWidth>& d, const uint32_t (&a)[4], uint64_t b) {
  if constexpr (kWidth == 32) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n32k16.f32.%21.%21 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
        "{%16, %17, %18, %19}, %20, 1, 1, 1, %22;"
        : OPKILN_EIGHT(0), OPKILN_EIGHT(8)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "C"(TypeName<T>::kText),
          "n"(int{kTransposes}));
  } else if constexpr (kWidth == 64) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.%37.%37 {" OPKILN_FIRST_32 "}, "
        "{%32, %33, %34, %35}, %36, 1, 1, 1, %38;"
        : OPKILN_32(0)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "C"(TypeName<T>::kText),
          "n"(int{kTransposes}));
  } else if constexpr (kWidth == 256) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n256k16.f32.%133.%133 {" OPKILN_FIRST_64 ", "
        "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
        "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "
        "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "
        "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127}, "
        "{%128, %129, %130, %131}, %132, 1, 1, 1, %134;"
        : OPKILN_32(0), OPKILN_32(32), OPKILN_32(64), OPKILN_32(96)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "C"(TypeName<T>::kText),
          "n"(int{kTransposes}));
  } else {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.%69.%69 {" OPKILN_FIRST_64 "}, "
        "{%64, %65, %66, %67}, %68, 1, 1, 1, %70;"
        : OPKILN_32(0), OPKILN_32(32)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "C"(TypeName<T>::kText),
          "n"(int{kTransposes}));
  }
}
// clang-format on

#undef OPKILN_FIRST_64
#undef OPKILN_FIRST_32
#undef OPKILN_32
#undef OPKILN_EIGHT

// Moves registers between warpgroups. The kernel needs __launch_bounds__(threads, 1), and each role
// must be a branch of one if/else.
template <int kCount>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace opkiln::kernels::ptx
