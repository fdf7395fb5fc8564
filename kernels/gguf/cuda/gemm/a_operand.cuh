// Turns packed weights in shared memory into the tensor cores' left factor, for mainloop.cuh. Each
// weight is worked out in float32 and rounded to the activations' type.
#pragma once

#include "kernels/gguf/cuda/scales.cuh"
#include "kernels/math/bits.h"

namespace opkiln::kernels::gguf {

// A lane's share of kColumns values of one row. Once made, it no longer reads shared memory.
template <class Format, class T, int kColumns, bool = kIsQuantized<Format>>
class RowShare {
 public:
  __device__ __forceinline__ explicit RowShare(const uint8_t* blocks)
      : RowShare(Row{blocks, threadIdx.x % 4}) {}

  // The lane's two pairs of a run. Runs come in order.
  __device__ __forceinline__ uint2 pairs(int run) {
    if (run % kGroupRuns == 0) {
      current_ = next_;
      if (run + kGroupRuns < kColumns / kRun) next_ = factors_of(run / kGroupRuns + 1);
    }
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t placed = __byte_perm(codes_[run], math::bits_of(kBase),
                                          kIsShort ? 0x7044 + (i << 8) : 0x7404 + (i << 4));
      values[i] = fmaf(math::float_of(placed), current_.scale, current_.offset);
    }
    return {cuda::narrow_pair<T>(values[0], values[1]), cuda::narrow_pair<T>(values[2], values[3])};
  }

 private:
  using Row = Reader<Format, Share::kFragment>;
  static constexpr int kGroupRuns = Format::kGroup / kRun;
  // A byte placed in the significand of kBase adds to it, so it needs no conversion. Taking kBase
  // away again goes into the offset, at an error far below that of the rounding.
  static constexpr bool kIsShort = Format::kCodeBits < 8;
  static constexpr float kBase = kIsShort ? 128 : 32768;
  static constexpr float kBias = kBase + Format::kZero;

  __device__ __forceinline__ explicit RowShare(Row row)
      : factors_(row, kBias), next_(factors_of(0)) {
#pragma unroll
    for (int run = 0; run < kColumns / kRun; ++run) codes_[run] = codes_in<Format>(row, run);
  }

  __device__ __forceinline__ Factors factors_of(int group) const {
    const float scale = factors_.scale(group);
    return {scale, Format::kHasOffset ? factors_.offset(group) : -kBias * scale};
  }

  SharedFactors<Format, kColumns> factors_;
  Factors next_;  // fetched a group ahead, which hides the shuffle
  Factors current_;
  uint32_t codes_[kColumns / kRun];
};

template <class Format, class T, int kColumns>
class RowShare<Format, T, kColumns, false> {
 public:
  __device__ __forceinline__ explicit RowShare(const uint8_t* row) {
    const auto* mine =
        reinterpret_cast<const cuda::Floats::Type<Format::kDType>*>(row) + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) values_[i] = float(mine[i / 2 * 8 + i % 2]);
  }

  // Rounding here and no sooner keeps ptxas from serializing the products.
  __device__ uint2 pairs(int run) const {
    const float* four = values_ + 4 * run;
    return {cuda::narrow_pair<T>(four[0], four[1]), cuda::narrow_pair<T>(four[2], four[3])};
  }

 private:
  float values_[kColumns / 4];
};

}  // namespace opkiln::kernels::gguf
