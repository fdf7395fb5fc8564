// Entry points of RMS norm and its derivative.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/core/dtype.h"
#include "kernels/core/portability.h"
#include "kernels/cpu/tier.h"

namespace opkiln::kernels::norm {

// [outer, inner, width], dense in the last. Strides are in elements.
struct Rows {
  const void* data;
  int64_t inner;  // 0 if there is no outer dimension
  int64_t outer_stride;
  int64_t inner_stride;

  template <class T>
  OPKILN_HOST_DEVICE const T* at(int64_t row) const {
    const int64_t outer = inner == 0 ? 0 : row / inner;
    return static_cast<const T*>(data) + outer * outer_stride +
           (row - outer * inner) * inner_stride;
  }
};

enum class RmsMode : uint8_t {
  kPlain,
  kResidual,  // normalizes x + other, rounded, and stores that in `sum` too
  kAdd,       // adds `other` to the norm, and multiplies by any `factor`
  kBackward,  // `other` is the incoming gradient
};

struct RmsParams {
  DType dtype;
  RmsMode mode;
  int64_t rows;  // both are positive
  int64_t width;
  Rows x;
  Rows other;
  const void* weight;  // dense and 16-byte aligned, or null
  bool has_float32_weight;
  double epsilon;
  void* out;  // both are dense and 16-byte aligned
  void* sum;
  const float* factor = nullptr;
};

// What a row's sums of x^2 and of g * weight * x come to. The result is x * weight * scale, and the
// derivative is g * weight * scale + x * slope.
template <class S>
struct RmsFactors {
  OPKILN_HOST_DEVICE RmsFactors(S squares, S products, S inverse_width, S epsilon)
      : scale(inverse_root(squares * inverse_width + epsilon)),
        slope(-products * inverse_width * scale * scale * scale) {}

  OPKILN_HOST_DEVICE static S inverse_root(S value) {
#ifdef __CUDA_ARCH__
    return rsqrt(value);
#else
    return 1 / std::sqrt(value);
#endif
  }

  S scale;
  S slope;
};

// Calls `body.operator()<T, Weight, mode>()` with a back end's types.
template <class Floats, class Body>
void dispatch_rms(const RmsParams& params, const Body& body) {
  Floats::dispatch_with_float64(params.dtype, [&]<class T>() {
    const auto with = [&]<class Weight>() {
      using enum RmsMode;
      if (params.mode == kPlain) return body.template operator()<T, Weight, kPlain>();
      if (params.mode == kResidual) return body.template operator()<T, Weight, kResidual>();
      if (params.mode == kAdd) return body.template operator()<T, Weight, kAdd>();
      body.template operator()<T, Weight, kBackward>();
    };
    if (params.has_float32_weight) return with.template operator()<Compute<T>>();
    with.template operator()<T>();
  });
}

void run_cpu(const RmsParams& params);
template <cpu::Tier kTier>
void run_tier(const RmsParams& params);

void run_cuda(const RmsParams& params, Stream stream);

// The weight of an RMS norm: dense, at a multiple of 16.
struct NormWeight {
  const void* data;
  bool is_float32;  // and otherwise of x's dtype
};

// On CUDA: out = (residual + the norm of the sum of two branches' norms) * factor, for dense rows
// of 16-bit values in whole aligned packs.
struct TwoBranchParams {
  static constexpr int kMaxWidth = 4096;

  DType dtype;
  int64_t rows;
  int width;
  const void* branches[2];
  const void* residual;
  NormWeight weights[3];  // of the branches, and of their sum
  float epsilon;
  const float* factor;  // or null
  void* out;
};

void run_cuda(const TwoBranchParams& params, Stream stream);

}  // namespace opkiln::kernels::norm
