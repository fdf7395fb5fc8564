// How a CUDA thread reads blocks (gguf/formats/block.h). Four threads share each k16.
#pragma once

#include "kernels/cuda/types.cuh"
#include "kernels/gguf/formats/block.h"
#include "kernels/math/bits.h"

namespace opkiln::kernels::gguf {

// Which four values of a k16 the thread with this `quarter` gets.
enum class Share {
  kAdjacent,  // from 4 * quarter on
  kFragment,  // the pairs at 2 * quarter and 2 * quarter + 8, as in an A operand
};

template <class Format, Share kShare>
struct Reader {
  const uint8_t* start;
  unsigned quarter;

  __device__ Reader skip(int bytes) const { return {start + bytes, quarter}; }

  __device__ uint32_t byte(int at) const { return start[at]; }
  __device__ float half(int at) const { return __half2float(load<__half>(at)); }
  __device__ float signed_byte(int at) const { return static_cast<int8_t>(byte(at)); }
  __device__ static float real(uint32_t word) { return word; }
  __device__ static float signed_real(uint32_t word) { return static_cast<int32_t>(word); }

  __device__ static float real_byte(uint32_t word, int which) {
    return static_cast<uint8_t>(__byte_perm(word, 0, 0x4440 + which));
  }

  __device__ uint32_t halfword(int at) const { return load<uint16_t>(at); }
  __device__ uint32_t two_halfwords(int first, int second) const {
    return halfword(first) + halfword(second) * 0x10000u;
  }

  __device__ uint32_t word(int at) const {
    if constexpr (kAlignment<Format> >= 4) return load<uint32_t>(at);
    return two_halfwords(at, at + 2);
  }

  __device__ uint32_t bytes(int at) const {
    if constexpr (kShare == Share::kAdjacent) return word(at + 4 * quarter);
    return two_halfwords(at + 2 * quarter, at + 2 * quarter + 8);
  }

  // The products put a copy of each wanted bit at the bottom of its byte, with no carry between.
  __device__ uint32_t bits(int at) const {
    const uint32_t all = halfword(at);
    if constexpr (kShare == Share::kAdjacent) {
      return (all >> 4 * quarter & 15) * 0x00204081u & 0x01010101u;
    }
    return (__byte_perm(all >> 2 * quarter, 0, 0x4140) & 0x00030003u) * 0x81u & 0x01010101u;
  }

  __device__ static uint32_t look_up(Table table, uint32_t quants) {
    // A permutation takes its four choices as nibbles, and picks among eight bytes only.
    const uint32_t nibbles = __byte_perm(quants * 0x110u, 0, 0x4431);
    const uint32_t lower = __byte_perm(table.words[0], table.words[1], nibbles);
    const uint32_t upper = __byte_perm(table.words[2], table.words[3], nibbles);
    return __byte_perm(lower, upper, (nibbles >> 1 & 0x4444) | 0x3210);
  }

 private:
  template <class Field>
  __device__ Field load(int at) const {
    const auto* aligned =
        static_cast<const uint8_t*>(__builtin_assume_aligned(start, kAlignment<Format>));
    return *reinterpret_cast<const Field*>(aligned + at);
  }
};

// The exact values of four quants.
template <class Format>
__device__ __forceinline__ void decode(uint32_t quants, ScaleMin scale_min, float* four) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // In the low bits of 2^23, a byte needs no conversion.
    const float quant =
        math::float_of(__byte_perm(quants, 0x4b000000, 0x7440 + i)) - (0x1p23f + Format::kZero);
    four[i] =
        Format::kHasMin ? fmaf(scale_min.scale, quant, scale_min.min) : scale_min.scale * quant;
  }
}

}  // namespace opkiln::kernels::gguf
