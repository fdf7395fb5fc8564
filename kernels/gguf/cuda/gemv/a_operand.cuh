#pragma once

#include "kernels/gguf/cuda/gemv/x_scale.cuh"
#include "kernels/gguf/cuda/look_up.cuh"

namespace opkiln::kernels::gguf {

// The GEMV has x in registers, so it can take each k16 in whichever order suits the format.
template <class Format, Share kShare = kBestShare<Format>>
using GemvRow =
    Reader<Format, kShare == Share::kFragment ? kShare : Share::kAdjacent, HasSigns<Format>>;

// With single bytes the shares take the same instructions, and a fragment's loads span fewer banks.
// That suits the kernels for experts and for one row. The plain GEMV would spill.
template <class Format>
inline constexpr Share kCompactShare =
    HasLevels<Format>&& kAlignment<Format> == 1 ? Share::kFragment : kBestShare<Format>;

template <class Format, class Row>
__device__ __forceinline__ auto share_of(Row row, int k16) {
  if constexpr (kBestShare<Format> == Share::kEights) {
    // It is another lane's adjacent share, of one of the two k16s.
    const unsigned eight = row.quarter % 2;
    return Format::quants(Row{row.start, 2 * eight + k16 % 2, row.codebook, eight},
                          k16 / 2 * 2 + row.quarter / 2 % 2);
  } else {
    return quants_in<Format>(row, k16);
  }
}

// A lane's share of a k16 of x. A `Word` holds two of its elements.
template <Share kShare, class Word>
struct alignas(2 * sizeof(Word)) XShare {
  Word first;
  Word second;

  __device__ __forceinline__ static XShare load(const void* row, int k16,
                                                unsigned quarter = threadIdx.x % 4) {
    if constexpr (kShare == Share::kAdjacent)
      return static_cast<const XShare*>(row)[4 * k16 + quarter];
    if constexpr (kShare == Share::kEights)
      return static_cast<const XShare*>(row)[k16 / 2 * 8 + quarter * 2 + k16 % 2];
    const Word* own = static_cast<const Word*>(row) + 8 * k16 + quarter;
    return {own[0], own[4]};
  }
};

template <Share kShare>
__device__ __forceinline__ uint2 load_16_bit_share(const void* row, int k16) {
  const auto [first, second] = XShare<kShare, uint32_t>::load(row, k16);
  return {first, second};
}

// How quants become 16-bit values for activations of type T, with no conversion instruction. Such a
// value is (quant - zero + kBias) / kUnit.
template <class Format, class T, bool = kIsQuantized<Format>>
struct QuantOperand {
  // A byte alone is a denormal. Up to seven bits also fit into the significand of a bfloat16 128.
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  static constexpr bool kIsDenormal = kIsHalf || Format::kQuantBits == 8 || HasSigns<Format>;
  static constexpr bool kScalesX = HasSigns<Format> && std::is_same_v<T, __nv_bfloat16>;
  static constexpr int kZero = HasSigns<Format> ? 0 : Format::kZero;
  // A bias saves a subtraction, and costs some of the 24 bits of the accumulators. float32 needs
  // them all.
  static constexpr bool kIsBiased = kIsHalf || kScalesX || (sizeof(T) == 2 && !kIsDenormal);
  static constexpr float kBias = kIsBiased ? kZero + (kIsDenormal ? 0 : 128) : 0;
  static constexpr int kShift = IsFp4<Format> ? Fp4Pairs::kShift<T> : 0;
  static constexpr float kUnit = (kIsHalf       ? 0x1p24f
                                  : kScalesX    ? XScale::kUnit
                                  : kIsDenormal ? 64
                                                : 1) /
                                 (1 << kShift);
  static constexpr bool kHasMins = Format::kHasMin || kBias != 0;

  // One k16 of two rows, as the tensor cores' A operand.
  template <class Row>
  __device__ __forceinline__ static void unpack(Row upper, Row lower, int k16, uint32_t (&a)[4]) {
    const auto first = share_of<Format>(upper, k16);
    const auto second = share_of<Format>(lower, k16);
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = centred(placed(i % 2 == 0 ? first : second, i / 2));
  }

 private:
  static constexpr uint32_t kBase = kIsDenormal ? 0 : 0x43004300;

  __device__ static uint32_t placed(uint32_t quants, int which) {
    return __byte_perm(quants, kBase, which == 0 ? 0x5150 : 0x5352);
  }
  __device__ static uint32_t placed(SpacedQuants quants, int which) {
    // With kBase second, ptxas would make it the immediate and keep each choice in a register.
    return ptx::prmt(kBase, quants.words[which], 0x1614 + 0x101 * quants.first[which]);
  }

  __device__ static uint32_t placed(SignedPairs quants, int which) { return quants.pairs[which]; }

  __device__ static uint32_t placed(Fp4Pairs quants, int which) { return quants.placed<T>(which); }

  __device__ static uint32_t centred(uint32_t pair) {
    if constexpr (kIsBiased) return pair;
    const auto both = [](float value) { return __float2bfloat162_rn(value); };
    const auto given = reinterpret_cast<__nv_bfloat162&>(pair);
    const __nv_bfloat162 result = kIsDenormal ? __hfma2(given, both(0x1p127f), both(-kZero / kUnit))
                                              : __hsub2(given, both(128 + kZero));
    return reinterpret_cast<const uint32_t&>(result);
  }
};

// Unquantized weights are rounded to the type of x, which has 16 bits.
template <class Format, class T>
struct QuantOperand<Format, T, false> {
  static constexpr float kBias = 0;
  static constexpr float kUnit = 1;
  static constexpr bool kHasMins = false;
  static constexpr bool kScalesX = false;

  template <class Row>
  __device__ __forceinline__ static void unpack(Row upper, Row lower, int k16, uint32_t (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Row row = i % 2 == 0 ? upper : lower;
      const int first = k16 * kK16 + start_of_pair<Share::kAdjacent>(row.quarter, i / 2);
      a[i] = cuda::pack_half2<T>(row.value(first), row.value(first + 1));
    }
  }
};

}  // namespace opkiln::kernels::gguf
