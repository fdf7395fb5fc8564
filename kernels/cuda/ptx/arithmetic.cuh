// Single instructions that CUDA C++ reaches only through slower library functions.
#pragma once

#include <cstdint>

namespace opkiln::kernels::ptx {

// Within 2 ulp; results below 2^-126 become 0.
__device__ __forceinline__ float ex2_approx_ftz(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Within 1 ulp for a normal x whose reciprocal is normal.
__device__ __forceinline__ float rcp_approx_ftz(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float max_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float min_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Each of the four low nibbles of `choices` picks one of the bytes of `low` and `high`. Unlike in
// __byte_perm, its top bit asks for that byte's top bit, eight times.
__device__ __forceinline__ uint32_t prmt(uint32_t low, uint32_t high, uint32_t choices) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(choices));
  return result;
}

// a * b + c. Left to itself the compiler may shift and mask instead, on units that are busier.
__device__ __forceinline__ uint32_t mad_lo(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// By an addition, since a select would take the busier integer pipe. It turns -0 into 0.
__device__ __forceinline__ void copy_if(bool condition, float from, float& to) {
  asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p add.rn.f32 %0, %1, 0f00000000; }"
      : "+f"(to)
      : "f"(from), "r"(static_cast<uint32_t>(condition)));
}

}  // namespace opkiln::kernels::ptx
