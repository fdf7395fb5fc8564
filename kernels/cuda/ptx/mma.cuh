// mma.sync.m16n8k16 on 16-bit values, and ldmatrix (sm_80 and later).
//
// What lane 4 * g + t holds. Each register of A and B is two values that are neighbours along K.
//
//   A, 16 x 16    k: 2t    2t + 8      B, 16 x 8      n: g      D, 16 x 8    n: 2t    2t + 1
//   row g            a[0]  a[2]        k: 2t             b0     row g           d[0]  d[1]
//   row g + 8        a[1]  a[3]        k: 2t + 8         b1     row g + 8       d[2]  d[3]
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace opkiln::kernels::ptx {

// As PTX spells it.
template <class T>
struct TypeName;

template <>
struct TypeName<__half> {
  static constexpr char kText[] = "f16";
};

template <>
struct TypeName<__nv_bfloat16> {
  static constexpr char kText[] = "bf16";
};

// d += a * b, for the four floats at d. The sum is truncated.
template <class T>
__device__ __forceinline__ void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.%10.%10.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "C"(TypeName<T>::kText));
}

// The same for a of 16 x 8 and b of 8 x 8 floats, of which the upper 19 bits count. Where the
// 16-bit product has a pair, this has one value.
__device__ __forceinline__ void mma_tf32(float (&d)[4], const float (&a)[4], float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// Loads four 8 x 8 matrices from shared memory. Lane 8 * m + r gives the address of row r of matrix
// m, and lane 4 * g + t gets columns 2t and 2t + 1 of row g of each.
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&pairs)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row_address)
               : "memory");
}

// The same, but the lane gets rows 2t and 2t + 1 of column g.
__device__ __forceinline__ void ldmatrix_x4_trans(uint32_t (&pairs)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row_address)
               : "memory");
}

// The reverse of ldmatrix_x4 (sm_90 and later).
__device__ __forceinline__ void stmatrix_x4(uint32_t row_address, const uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row_address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// Transposes an 8 x 8 matrix, of which lane 4 * g + t has columns 2t and 2t + 1 of row g.
__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace opkiln::kernels::ptx
