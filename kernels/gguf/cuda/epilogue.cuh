// The epilogue of the GEMV, the GEMM and the split-K reduction: from accumulators to `out`.
//
//   value = accumulator * scale + bias       (a residual is a bias with a row for each row of x)
//   out   = value, or if gated: activation(value of row 2i) * (value of row 2i + 1)
//
// It takes the accumulators of two neighbouring weight rows, since those make one gated result.
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/gguf/gguf.h"

namespace opkiln::kernels::gguf {

// The formula of math/gate.h. A 16-bit result can do with the approximate instructions.
template <class T>
__device__ __forceinline__ float gate_for(float gate, float up, const math::Gate<float>& c) {
  if constexpr (sizeof(T) == 4) return math::Activations<float>::gated(gate, up, c);
  constexpr float kUnit = -std::numbers::log2e_v<float>;
  const float g = ptx::min_nan(gate, c.limit);
  const float u = ptx::max_nan(ptx::min_nan(up, c.limit), -c.limit) + c.shift;
  const float slope = fmaf(c.cubic * kUnit, fminf(g * g, math::kMaxGateSquare), c.linear * kUnit);
  return g * ptx::rcp_approx_ftz(1 + ptx::ex2_approx_ftz(g * slope)) * u;
}

template <class T>
class Epilogue {
 public:
  struct alignas(2 * sizeof(T)) Pair {
    T first;
    T second;
  };

  // `row` is an even row of the weight. The functions' `x_row` counts from `first_x_row`.
  __device__ Epilogue(const GemmParams& p, int64_t first_x_row, int row)
      : p_(p),
        bias_(static_cast<const T*>(p.bias) + first_x_row * p.bias_stride + row),
        second_bias_(bias_ + 1),
        scale_(p.scale + row),
        out_(static_cast<T*>(p.out) + first_x_row * p.out_stride + (row >> p.is_gated)),
        has_second_(row + 1 < int(p.weight.rows)),
        second_scale_(scale_ + has_second_) {}

  // For the GEMM, which may be grouped.
  __device__ Epilogue(const GemmParams& p, int64_t first_x_row, int row, int expert)
      : Epilogue(p, first_x_row, row) {
    const GemmGroups& groups = p.groups;
    const int64_t place = (expert * p.weight.rows + row) >> groups.has_two_tensors;
    bias_ += place - row;
    scale_ += place - row;
    second_bias_ =
        groups.has_two_tensors ? static_cast<const T*>(groups.up_bias) + place : bias_ + 1;
    second_scale_ = groups.has_two_tensors ? groups.up_scale + place : scale_ + has_second_;
  }

  // Apart from the stores, so that a kernel can ask for it early.
  __device__ __forceinline__ Pair load_bias(int x_row) const {
    Pair bias = {};
    if (p_.bias == nullptr) return bias;
    bias.first = bias_[x_row * p_.bias_stride];
    if (has_second_) bias.second = second_bias_[x_row * p_.bias_stride];
    return bias;
  }

  // `factor` is one that the kernel has for both rows.
  __device__ __forceinline__ float2 load_scale(float factor = 1) const {
    if (p_.scale == nullptr) return {factor, factor};
    return {factor * *scale_, factor * *second_scale_};
  }

  __device__ __forceinline__ static float2 values(float2 acc, float2 scale, Pair bias) {
    return {fmaf(acc.x, scale.x, float(bias.first)), fmaf(acc.y, scale.y, float(bias.second))};
  }

  __device__ __forceinline__ void store(int x_row, float2 values) const {
    p_.is_gated ? store_gated(x_row, gated(values)) : store_plain(x_row, values);
  }

  __device__ __forceinline__ float gated(float2 values) const {
    return gate_for<T>(values.x, values.y, p_.gate);
  }

  // The two cases of `store`, for a kernel that decides once for many results.
  __device__ __forceinline__ void store_gated(int x_row, float result) const {
    out_[x_row * p_.out_stride] = T(result);
  }
  __device__ __forceinline__ void store_plain(int x_row, float2 values) const {
    out_[x_row * p_.out_stride] = T(values.x);
    if (has_second_) out_[x_row * p_.out_stride + 1] = T(values.y);
  }

  // Whether a pair of 16-bit values can move as one word, by the two functions below.
  __device__ bool can_vectorize() const {
    const auto is_even = [](const void* start, int64_t stride) {
      return stride % 2 == 0 && reinterpret_cast<uintptr_t>(start) % sizeof(Pair) == 0;
    };
    return has_second_ && is_even(p_.out, p_.out_stride) && is_even(p_.bias, p_.bias_stride);
  }
  __device__ __forceinline__ cuda::Half2<T> load_bias_vector(int x_row) const {
    return *reinterpret_cast<const cuda::Half2<T>*>(bias_ + x_row * p_.bias_stride);
  }
  __device__ __forceinline__ void store_vector(int x_row, float2 values) const {
    *reinterpret_cast<uint32_t*>(out_ + x_row * p_.out_stride) =
        cuda::pack_half2<T>(values.x, values.y);
  }

 private:
  const GemmParams& p_;
  const T* bias_;
  const T* second_bias_;
  const float* scale_;
  T* out_;
  bool has_second_;
  const float* second_scale_;
};

}  // namespace opkiln::kernels::gguf
