// How a CUDA thread looks up quants: the overloads of formats/codebook.h and formats/levels.h, and
// the codebooks on the device.
#pragma once

#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/gguf/cuda/reader.cuh"

namespace opkiln::kernels::gguf {

template <HasCodebook Format, int kZero>
__device__ __align__(16) const
    typename decltype(Format::kCodebook)::Entries kDeviceEntries = kEntries<Format, kZero>;

// Null for a format that has none.
template <class Format, bool kKeepsSigns = false>
__device__ __forceinline__ const uint8_t* global_codebook() {
  if constexpr (HasCodebook<Format>) {
    return reinterpret_cast<const uint8_t*>(&kDeviceEntries < Format,
                                            kKeepsSigns ? 0 : Format::kZero >);
  }
  return nullptr;
}

// By the block's first `threads`, in whole warps. It may come before pdl_wait(). A copy for each
// bank would end the lookups' conflicts, but they are not what the GEMV waits for.
template <class Format, bool kKeepsSigns = false>
__device__ __forceinline__ void copy_codebook(uint8_t* shared, int threads) {
  if constexpr (HasCodebook<Format>) {
#pragma unroll 1
    for (int at = 16 * threadIdx.x; at < kCodebookBytes<Format>; at += 16 * threads)
      ptx::cp_async(shared + at, global_codebook<Format, kKeepsSigns>() + at, 16);
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
    ptx::bar_sync(threads);
  }
}

// Four values in 16 bits each, whose low byte is the magnitude and whose top bit is the sign.
struct SignedPairs {
  uint32_t pairs[2];
};

template <class Format, bool kKeepsSigns>
__device__ __forceinline__ auto entry_at(Reader<Format, Share::kAdjacent, kKeepsSigns> row,
                                         uint32_t index) {
  using Entry = typename decltype(Format::kCodebook)::Entry;
  const uint32_t at = ptx::mad_lo(index, sizeof(Entry), 4 * row.quarter % sizeof(Entry));
  return Entry{*reinterpret_cast<const uint32_t*>(row.codebook + at)};
}

// Lookups keep shared memory busy, so two k16s share an aligned word in the place of a byte each.
template <class Format, bool kKeepsSigns>
__device__ __forceinline__ uint32_t index_from(Reader<Format, Share::kAdjacent, kKeepsSigns> row,
                                               int at, unsigned i, uint32_t uppers,
                                               unsigned which) {
  const unsigned shift = kAlignment<Format> >= 4 ? 0 : reinterpret_cast<uintptr_t>(row.start) % 4;
  const auto* words = reinterpret_cast<const uint32_t*>(row.start - shift) + at / 4;
  const uint32_t both =
      __funnelshift_r(words[0], kAlignment<Format> >= 4 ? 0 : words[1], 8 * (shift + i));
  return ptx::prmt(both, uppers, 0xcc40 + 0x10 * which + at % 4);
}

template <int kZero, class Format, bool kKeepsSigns>
__device__ __forceinline__ auto with_signs(Reader<Format, Share::kAdjacent, kKeepsSigns> /*block*/,
                                           uint32_t quants, Signs signs) {
  if constexpr (kKeepsSigns) {
    const uint32_t tops = signs.tops & 0x80808080u;
    return SignedPairs{{ptx::prmt(quants, tops, signs.is_reversed ? 0x6170 : 0x5140),
                        ptx::prmt(quants, tops, signs.is_reversed ? 0x4352 : 0x7362)}};
  } else {
    const uint32_t masks = ptx::prmt(signs.tops, 0, signs.is_reversed ? 0x89ab : 0xba98);
    return ptx::mad_lo(quants & masks & (kZero - 1) * 0x01010101u, -2u, quants);
  }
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

// Four FP4 values. Pair i is the low nibbles, or the high ones, of two bytes that are sign-extended
// to 16 bits.
struct Fp4Pairs {
  uint32_t bytes[2];
  unsigned is_high[2];

  // An exponent and a mantissa go so far up, to where those of a 16-bit T meet.
  template <class T>
  static constexpr int kShift = std::is_same_v<T, __half> ? 9 : 6;

  // As two T, in which 1 has become the least normal number.
  template <class T>
  __device__ uint32_t placed(int which) const {
    constexpr uint32_t kSigns = 0x80008000;
    constexpr uint32_t kMagnitudes = 0x70007 << kShift<T>;
    const uint32_t pair = bytes[which];
    if (is_high[which]) return pair * (1 << kShift<T> >> 4) & (kSigns | kMagnitudes);
    if constexpr (std::is_same_v<T, __half>)
      return (pair << 12 & kSigns) | (pair << kShift<T> & kMagnitudes);
    // The product has two copies of each nibble, which do not overlap.
    return (pair & 0xf000f) * ((1 << 12) + (1 << kShift<T>)) & (kSigns | kMagnitudes);
  }
};

template <class Format>
concept IsFp4 = HasSigns<Format> && HasLevels<Format>;

// Pair i is the low nibbles, or the high ones, of the two bytes from `at[i]`. The other nibbles
// belong to other pairs, and the compiler shares the work with those.
template <class Format, Share kShare, bool kKeepsSigns>
__device__ __forceinline__ auto look_up_pairs(Reader<Format, kShare, kKeepsSigns> block,
                                              Levels levels, const unsigned (&at)[2],
                                              const unsigned (&is_high)[2]) {
  if constexpr (kKeepsSigns) {
    const auto extended = [&](int first) {
      return kAlignment<Format> == 1 ? ptx::prmt(block.byte(first), block.byte(first + 1), 0xc480)
                                     : ptx::prmt(block.halfword(first), 0, 0x9180);
    };
    return Fp4Pairs{{extended(at[0]), extended(at[1])}, {is_high[0], is_high[1]}};
  } else {
    return SpacedQuants{
        {look_up(levels, block.halfword(at[0])), look_up(levels, block.halfword(at[1]))},
        {is_high[0], is_high[1]}};
  }
}

template <class Format, Share kShare, bool kKeepsSigns>
__device__ __forceinline__ auto levels_of_16_bytes(Reader<Format, kShare, kKeepsSigns> block,
                                                   Levels levels, int at, unsigned is_high) {
  const auto start = [&](int i) { return at + start_of_pair<kShare>(block.quarter, i); };
  return look_up_pairs(block, levels, {start(0), start(1)}, {is_high, is_high});
}

template <class Format, Share kShare, bool kKeepsSigns>
__device__ __forceinline__ auto levels_of_8_bytes(Reader<Format, kShare, kKeepsSigns> block,
                                                  Levels levels, int at) {
  if constexpr (kShare == Share::kAdjacent) {
    return levels_of_16_bytes(decltype(block){block.start, block.quarter % 2}, levels, at,
                              block.quarter / 2);
  } else {
    const unsigned start = at + 2 * block.quarter;
    return look_up_pairs(block, levels, {start, start}, {0, 1});
  }
}

}  // namespace opkiln::kernels::gguf
