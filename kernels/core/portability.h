#pragma once

// Marks a function that CPU and CUDA kernels share.
#ifdef __CUDACC__
#define OPKILN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define OPKILN_HOST_DEVICE inline __attribute__((always_inline))
#endif

// cudaStream_t is a pointer to this, so entry points can name a stream without CUDA's headers.
struct CUstream_st;

namespace opkiln::kernels {

using Stream = CUstream_st*;

template <class T>
OPKILN_HOST_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
OPKILN_HOST_DEVICE constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

// By value, unlike std::min and std::max, so device code may pass them a constexpr variable.
template <class T>
OPKILN_HOST_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OPKILN_HOST_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

}  // namespace opkiln::kernels
