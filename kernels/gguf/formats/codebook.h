// What the IQ1 to IQ3 formats share. Each 8 or 4 of their values are an entry of a codebook, and in
// IQ2 and IQ3 each value has a sign besides.
#pragma once

#include <array>

#include "kernels/gguf/formats/block.h"
#include "kernels/gguf/formats/codebooks.h"

namespace opkiln::kernels::gguf {

// A codebook with a byte for each value, which is that of its level.
template <class Entry, size_t kSize>
constexpr std::array<Entry, kSize> expanded(const uint16_t (&levels)[kSize],
                                            std::array<uint8_t, 8> bytes) {
  constexpr int kBits = 16 / sizeof(Entry);
  std::array<Entry, kSize> entries{};
  for (size_t i = 0; i < kSize * sizeof(Entry); ++i) {
    const size_t entry = i / sizeof(Entry);
    const size_t value = i % sizeof(Entry);
    entries[entry] |= Entry{bytes[levels[entry] >> kBits * value & ((1 << kBits) - 1)]}
                      << 8 * value;
  }
  return entries;
}

inline constexpr std::array<uint8_t, 8> kIq2Magnitudes{8, 25, 43};

// An IQ1 value is -1, 0 or 1, plus or minus an eighth. In eighths from -9, the entry has the lower.
inline constexpr auto kIq1Codebook = expanded<uint64_t>(kIQ1_SLevels, {0, 8, 16});

inline uint64_t iq1_entry(uint32_t index, uint32_t is_lower) {
  return kIq1Codebook[index] + (is_lower ^ 1) * 0x0202020202020202;
}

// kZero plus each magnitude, or minus it where `signs` has a 1. kZero is a power of two above them.
template <int kZero, class Word>
OPKILN_HOST_DEVICE Word with_signs(Word magnitudes, Word signs) {
  return ((magnitudes | kZero * 0x01010101u) ^ signs * (2 * kZero - 1)) + signs;
}

// The 16 signs of a k16 from two sets of 7. Each eighth sign makes the negative values even in
// number.
template <class Word>
OPKILN_HOST_DEVICE Word with_parity(Word first, Word second) {
  const Word both = (first & 127) | (second & 127) << 8;
  Word parity = both ^ both >> 4;
  parity ^= parity >> 2;
  return both | ((parity ^ parity >> 1) & 0x0101) << 7;
}

// For the half of a group whose word has four sets of 7 signs.
template <class Block, class Word>
OPKILN_HOST_DEVICE auto signs_in(Block block, Word word, unsigned half) {
  return block.spread(with_parity(word >> 14 * half, word >> (14 * half + 7)));
}

// The float16 scale times 2n + 1 of `unit`.
template <class Block, class Word>
OPKILN_HOST_DEVICE ScaleMinFor<Block> odd_multiple(Block block, Word n, float unit) {
  return {block.half(0) * unit * block.real(2 * n + 1)};
}

}  // namespace opkiln::kernels::gguf
