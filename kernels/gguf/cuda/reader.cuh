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
  kEights,    // 8 neighbours of each two k16s, the first four in the first
};

template <class Format>
concept PairsHalves = Format::kPairsHalves;
// Two entries of its codebook have their signs in one field.
template <class Format>
concept SharesSigns = sizeof(typename decltype(Format::kCodebook)::Entry) == 4;

// The share that takes fewer instructions, for a kernel that has the choice.
template <class Format>
inline constexpr Share kBestShare = PairsHalves<Format>   ? Share::kFragment
                                    : SharesSigns<Format> ? Share::kEights
                                                          : Share::kAdjacent;

// Where the first or the second pair of a share starts.
template <Share kShare>
__device__ __forceinline__ unsigned start_of_pair(unsigned quarter, int which) {
  return kShare == Share::kAdjacent ? 4 * quarter + 2 * which : 2 * quarter + 8 * which;
}

// The signs of four values, as the top bits of four bytes.
struct Signs {
  uint32_t tops;
  bool is_reversed;
};

// With kKeepsSigns, a format that HasSigns gives SignedPairs or Fp4Pairs in the place of quants,
// and its codebook lacks kZero.
template <class Format, Share kShare, bool kKeepsSigns = false>
struct Reader {
  const uint8_t* start;
  unsigned quarter;
  const uint8_t* codebook = nullptr;  // kEntries, where the kernel keeps them
  unsigned eight = quarter / 2;       // apart, so that the compiler sees who shares a load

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

  // These two are for adjacent shares. Their products make copies with no carry between.
  __device__ Signs signs(int at) const {
    return {byte(at + eight) * (0x80402010u >> quarter % 2 * 4), true};
  }
  template <class Seven>
  __device__ __forceinline__ Signs even_signs(Seven seven) const {
    const uint32_t bits = seven(*this, eight) & 127;
    return {ptx::mad_lo(__popc(bits), quarter << 31, bits * (0x10204080u >> quarter % 2 * 4)),
            false};
  }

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
