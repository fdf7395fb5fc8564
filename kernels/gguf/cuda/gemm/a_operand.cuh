// Turns packed weights in shared memory into the tensor cores' A operand, for the GEMM. Each
// weight is its float32 value, rounded to the activations' type.
#pragma once

#include "kernels/gguf/cuda/look_up.cuh"
#include "kernels/gguf/cuda/scales.cuh"
#include "kernels/math/bits.h"

namespace opkiln::kernels::gguf {

// A lane's share of kColumns values of one row. Once made, it no longer reads shared memory.
template <class Format, class T, int kColumns, bool = kIsQuantized<Format>>
class AOperand {
 public:
  __device__ __forceinline__ AOperand(const uint8_t* blocks, const uint8_t* codebook)
      : AOperand(Row{blocks, threadIdx.x % 4, codebook}) {}

  // The lane's two pairs of a k16. The k16s come in order.
  __device__ __forceinline__ uint2 pairs(int k16) {
    if (k16 % kK16PerGroup == 0) {
      current_ = next_;
      if (k16 + kK16PerGroup < kColumns / kK16) next_ = scale_min_of(k16 / kK16PerGroup + 1);
    }
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t placed = __byte_perm(quants_[k16], math::bits_of(kBase),
                                          kIsShort ? 0x7044 + (i << 8) : 0x7404 + (i << 4));
      values[i] = fmaf(math::float_of(placed), current_.scale, current_.min);
    }
    return {cuda::pack_half2<T>(values[0], values[1]), cuda::pack_half2<T>(values[2], values[3])};
  }

 private:
  // A fragment has parts of two entries of a codebook, so lanes look up one each and then trade.
  using Row = Reader<Format, HasCodebook<Format> ? Share::kAdjacent : Share::kFragment>;
  static constexpr int kK16PerGroup = Format::kGroup / kK16;
  // A byte placed in the significand of kBase adds to it, so it needs no conversion. Taking kBase
  // away again goes into the min, at an error far below that of the rounding.
  static constexpr bool kIsShort = Format::kQuantBits < 8;
  static constexpr float kBase = kIsShort ? 128 : 32768;
  static constexpr float kBias = kBase + Format::kZero;

  __device__ __forceinline__ explicit AOperand(Row row)
      : scale_mins_(row, kBias), next_(scale_min_of(0)) {
#pragma unroll
    for (int k16 = 0; k16 < kColumns / kK16; ++k16) {
      quants_[k16] = quants_in<Format>(row, k16);
      if constexpr (HasCodebook<Format>) {
        const auto of = [&](int lane) {
          return __shfl_sync(cuda::kAllLanes, quants_[k16], lane, 4);
        };
        quants_[k16] = row.fragment_of(of(row.quarter / 2), of(row.quarter / 2 + 2));
      }
    }
  }

  __device__ __forceinline__ ScaleMin scale_min_of(int group) const {
    const float scale = scale_mins_.scale(group);
    return {scale, Format::kHasMin ? scale_mins_.min(group) : -kBias * scale};
  }

  QuadScales<Format, kColumns> scale_mins_;
  ScaleMin next_;  // fetched a group ahead, which hides the shuffle
  ScaleMin current_;
  uint32_t quants_[kColumns / kK16];
};

// bfloat16 holds these scales and their products exactly, so a pair is worked out at once.
template <IsFp4 Format, int kColumns>
class AOperand<Format, __nv_bfloat16, kColumns, true> {
 public:
  __device__ __forceinline__ AOperand(const uint8_t* blocks, const uint8_t* /*codebook*/)
      : scales_(Row{blocks, threadIdx.x % 4}, 0), next_(scales_.scale(0)) {
#pragma unroll
    for (int k16 = 0; k16 < kColumns / kK16; ++k16)
      quants_[k16] = quants_in<Format>(Row{blocks, threadIdx.x % 4}, k16);
  }

  __device__ __forceinline__ uint2 pairs(int k16) {
    if (k16 % kK16PerGroup == 0) {
      current_ = __high2bfloat162(reinterpret_cast<const Pair&>(next_));
      if (k16 + kK16PerGroup < kColumns / kK16) next_ = scales_.scale(k16 / kK16PerGroup + 1);
    }
    return {pair(quants_[k16], 0), pair(quants_[k16], 1)};
  }

 private:
  using Row = Reader<Format, Share::kFragment, /*kKeepsSigns=*/true>;
  using Pair = __nv_bfloat162;
  static constexpr int kK16PerGroup = Format::kGroup / kK16;

  // The two factors' product would overflow for scales of 2 or more.
  __device__ uint32_t pair(Fp4Pairs quants, int which) const {
    const uint32_t placed = quants.placed<__nv_bfloat16>(which);
    const Pair level =
        __hmul2(reinterpret_cast<const Pair&>(placed), __float2bfloat162_rn(0x1p127f));
    const Pair value = __hmul2(level, current_);
    return reinterpret_cast<const uint32_t&>(value);
  }

  QuadScales<Format, kColumns> scales_;
  float next_;
  Pair current_;
  Fp4Pairs quants_[kColumns / kK16];
};

template <class Format, class T, int kColumns>
class AOperand<Format, T, kColumns, false> {
 public:
  __device__ __forceinline__ AOperand(const uint8_t* row, const uint8_t* /*codebook*/) {
    const Reader<Format, Share::kFragment> mine{row + threadIdx.x % 4 * 2 * Format::kBytes};
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) values_[i] = mine.value(i / 2 * 8 + i % 2);
  }

  // Rounding here and no sooner keeps ptxas from serializing the products.
  __device__ uint2 pairs(int k16) const {
    const float* four = values_ + 4 * k16;
    return {cuda::pack_half2<T>(four[0], four[1]), cuda::pack_half2<T>(four[2], four[3])};
  }

 private:
  float values_[kColumns / 4];
};

}  // namespace opkiln::kernels::gguf
