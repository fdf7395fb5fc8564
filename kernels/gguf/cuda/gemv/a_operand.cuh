#pragma once

#include "kernels/gguf/cuda/reader.cuh"

namespace opkiln::kernels::gguf {

// How quants become 16-bit values for activations of type T, with no conversion instruction. Such a
// value is (quant - zero + kBias) / kUnit.
template <class Format, class T>
struct QuantOperand {
  // A byte alone is a float16 denormal. In bfloat16 it goes into the significand of 128.
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  static constexpr uint32_t kBase = kIsHalf ? 0 : 0x43004300;
  // A bias saves a subtraction, and costs some of the 24 bits of the accumulators. float32 needs
  // them all.
  static constexpr bool kIsBiased = kIsHalf || (sizeof(T) == 2 && Format::kQuantBits < 8);
  static constexpr float kBias = kIsBiased ? Format::kZero + (kIsHalf ? 0 : 128) : 0;
  static constexpr float kUnit = kIsHalf ? 0x1p24f : 1;
  static constexpr bool kHasMins = Format::kHasMin || kBias != 0;

  // One k16 of two rows, as the tensor cores' A operand.
  template <class Row>
  __device__ __forceinline__ static void unpack(Row upper, Row lower, int k16, uint32_t (&a)[4]) {
    const uint32_t quants[2] = {quants_in<Format>(upper, k16), quants_in<Format>(lower, k16)};
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = pair(quants[i % 2], i / 2);
  }

 private:
  __device__ static uint32_t pair(uint32_t quants, int which) {
    const auto place = [which](uint32_t bytes) {
      return __byte_perm(bytes, kBase, which == 0 ? 0x5150 : 0x5352);
    };
    if constexpr (kIsBiased) {
      return place(quants);
    } else if constexpr (Format::kQuantBits < 8) {
      return subtract(place(quants), kBase + Format::kZero * 0x10001);
    } else {
      // There is room for seven bits. The eighth decides whether 128 or 256 is taken away.
      static_assert(Format::kZero == 128);
      return subtract(place(quants & 0x7f7f7f7f), place(~quants & 0x80808080));
    }
  }

  __device__ static uint32_t subtract(uint32_t a, uint32_t b) {
    const __nv_bfloat162 difference =
        __hsub2(reinterpret_cast<__nv_bfloat162&>(a), reinterpret_cast<__nv_bfloat162&>(b));
    return reinterpret_cast<const uint32_t&>(difference);
  }
};

}  // namespace opkiln::kernels::gguf
