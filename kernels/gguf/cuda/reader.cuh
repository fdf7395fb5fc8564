// How a CUDA thread reads blocks (gguf/formats/block.h). Four threads share each k16.
#pragma once

#include "kernels/cuda/ptx/arithmetic.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/gguf/formats/codebook.h"
#include "kernels/gguf/formats/floats.h"
#include "kernels/gguf/formats/levels.h"
#include "kernels/math/bits.h"

namespace opkiln::kernels::gguf {

// Which four values of a k16 the thread with this `quarter` gets.
enum class Share {
  kAdjacent,  // from 4 * quarter on
  kFragment,  // the pairs at 2 * quarter and 2 * quarter + 8, as in an A operand
};

// The share that takes fewer instructions, for a kernel that has the choice.
template <class Format>
inline constexpr Share kBestShare = requires {
  Format::kPairsHalves;
}
? Share::kFragment : Share::kAdjacent;

// Where the first or the second pair of a share starts.
template <Share kShare>
__device__ __forceinline__ unsigned start_of_pair(unsigned quarter, int which) {
  return kShare == Share::kAdjacent ? 4 * quarter + 2 * which : 2 * quarter + 8 * which;
}

// kEntries, where a kernel keeps them.
struct CodebookCopies {
  const uint8_t* start;
  unsigned stride;  // between entries
  unsigned own;     // this thread's word of its own copy
};

template <class Format, Share kShare>
struct Reader {
  const uint8_t* start;
  unsigned quarter;
  CodebookCopies codebook = {};

  __device__ Reader skip(int bytes) const { return {start + bytes, quarter, codebook}; }

  __device__ uint32_t byte(int at) const { return start[at]; }
  __device__ float half(int at) const { return __half2float(load<__half>(at)); }
  __device__ float signed_byte(int at) const { return static_cast<int8_t>(byte(at)); }
  __device__ static float real(uint32_t word) { return word; }
  __device__ static float signed_real(uint32_t word) { return static_cast<int32_t>(word); }
  __device__ static float from_half(uint32_t bits) { return __half2float(__ushort_as_half(bits)); }
  __device__ static float from_float(uint32_t bits) { return math::float_of(bits); }

  __device__ static float real_byte(uint32_t word, int which) {
    return static_cast<uint8_t>(__byte_perm(word, 0, 0x4440 + which));
  }

  __device__ uint32_t halfword(int at) const {
    if constexpr (kAlignment<Format> >= 2) return load<uint16_t>(at);
    return ptx::mad_lo(byte(at + 1), 256, byte(at));
  }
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

  // Of a double word, entry_at has left this thread's half in the low bits.
  template <class Entry>
  __device__ __forceinline__ uint32_t entries(Entry entry) const {
    if constexpr (kShare == Share::kAdjacent) {
      return entry(*this, sizeof(entry(*this, 0)) == 8 ? quarter / 2 : quarter);
    } else {
      static_assert(sizeof(entry(*this, 0)) == 4);
      return fragment_of(entry(*this, quarter / 2), entry(*this, quarter / 2 + 2));
    }
  }

  // From the adjacent shares of quarter / 2 and of quarter / 2 + 2.
  __device__ uint32_t fragment_of(uint32_t first, uint32_t second) const {
    return ptx::prmt(first, second, quarter % 2 == 0 ? 0x5410 : 0x7632);
  }

  // The products put a copy of each wanted bit at the bottom of its byte, with no carry between.
  __device__ uint32_t bits(int at) const {
    const uint32_t all = halfword(at);
    if constexpr (kShare == Share::kAdjacent) {
      return (all >> 4 * quarter & 15) * 0x00204081u & 0x01010101u;
    }
    return (__byte_perm(all >> 2 * quarter, 0, 0x4140) & 0x00030003u) * 0x81u & 0x01010101u;
  }

  // These two are for adjacent shares. Their products put each bit at the top of a byte, with no
  // carry between; the first has them in reverse order.
  __device__ uint32_t signs(int at) const {
    return ptx::prmt(byte(at + quarter / 2) * (0x80402010u >> quarter % 2 * 4), 0, 0x89ab);
  }
  template <class Seven>
  __device__ __forceinline__ uint32_t even_signs(Seven seven) const {
    const uint32_t bits = seven(*this, quarter / 2) & 127;
    const uint32_t spread = bits * (0x10204080u >> quarter % 2 * 4);
    return ptx::prmt(ptx::mad_lo(__popc(bits), quarter << 31, spread), 0, 0xba98);
  }
  __device__ static uint32_t less_twice(uint32_t a, uint32_t b) { return ptx::mad_lo(b, -2u, a); }

  // Of an unquantized format.
  __device__ float value(int index) const {
    if constexpr (HasDType<Format>) {
      return float(load<cuda::Floats::Type<Format::kDType>>(index * Format::kBytes));
    } else {
      const float value =
          from_float(static_cast<int8_t>(byte(index)) << 20 & 0x87f00000) * 0x1p120f;
      return fmaf(value * 7.3e35f, 0, value);  // Only NaN's bits, which have given 480, overflow.
    }
  }

 private:
  template <class Field>
  __device__ Field load(int at) const {
    const auto* aligned =
        static_cast<const uint8_t*>(__builtin_assume_aligned(start, kAlignment<Format>));
    return *reinterpret_cast<const Field*>(aligned + at);
  }
};

template <class Format>
__device__ __forceinline__ auto entry_at(Reader<Format, Share::kAdjacent> row, uint32_t index) {
  using Entry = typename decltype(Format::kCodebook)::Entry;
  const uint32_t at = ptx::mad_lo(index, row.codebook.stride, row.codebook.own);
  return Entry{*reinterpret_cast<const uint32_t*>(row.codebook.start + at)};
}

// Four quants in two words. Pair i is byte `first[i]` of `words[i]`, and the byte two further on.
struct SpacedQuants {
  uint32_t words[2];
  unsigned first[2];

  __device__ operator uint32_t() const {
    return ptx::prmt(words[0], words[1], 0x6420 + 0x11 * first[0] + 0x1100 * first[1]);
  }
};

// The levels of four nibbles. prmt picks among eight bytes, and a nibble of 8 or more gets the top
// bit of its byte instead. So with tables below 128, each of two lookups gives 0 for the other's.
__device__ __forceinline__ uint32_t look_up(Levels levels, uint32_t nibbles) {
  const auto [a, b, c, d] = levels.words;
  const uint32_t zero = c & 0x80808080u;
  const uint32_t upper = ptx::prmt(c - zero, d - zero, nibbles ^ 0x8888);
  if (zero == 0) return upper + ptx::prmt(a, b, nibbles);
  return zero + upper - ptx::prmt(zero - a, zero - b, nibbles);
}

// Two bytes have a pair of each of two k16s, which thus share their lookups.
template <class Format, Share kShare>
__device__ __forceinline__ SpacedQuants levels_of_16_bytes(Reader<Format, kShare> block,
                                                           Levels levels, int at,
                                                           unsigned is_high) {
  const auto pair = [&](int which) {
    return look_up(levels, block.halfword(at + start_of_pair<kShare>(block.quarter, which)));
  };
  return {{pair(0), pair(1)}, {is_high, is_high}};
}

template <class Format, Share kShare>
__device__ __forceinline__ SpacedQuants levels_of_8_bytes(Reader<Format, kShare> block,
                                                          Levels levels, int at) {
  if constexpr (kShare == Share::kAdjacent) {
    return levels_of_16_bytes(Reader<Format, kShare>{block.start, block.quarter % 2}, levels, at,
                              block.quarter / 2);
  }
  const uint32_t both = look_up(levels, block.halfword(at + 2 * block.quarter));
  return {{both, both}, {0, 1}};
}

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
