// What the IQ1 to IQ3 formats share. Each 8 or 4 of their values are an entry of the format's
// kCodebook, and in IQ2 and IQ3 each value has a sign besides. They read signs with:
//
//   signs(at)          the reader's share of the 16 bits there, each as a byte of 0 or 255
//   even_signs(seven)  the same from the low 7 bits of `seven(row, 0)` and `seven(row, 1)`; each
//                      eighth sign makes the negative values even in number
#pragma once

#include <array>

#include "kernels/gguf/formats/block.h"
#include "kernels/gguf/formats/codebooks.h"

namespace opkiln::kernels::gguf {

template <class EntryType, int kSize>
struct Codebook {
  using Entry = EntryType;
  using Entries = std::array<Entry, kSize>;

  const uint16_t (&levels)[kSize];
  int8_t values[8];  // of each level

  // With a byte for each value.
  constexpr Entries expanded(int zero) const {
    constexpr int kBits = 16 / sizeof(Entry);
    Entries entries{};
    for (int entry = 0; entry < kSize; ++entry) {
      for (int i = 0; i < 16 / kBits; ++i)
        entries[entry] |= Entry(zero + values[levels[entry] >> kBits * i & ((1 << kBits) - 1)])
                          << 8 * i;
    }
    return entries;
  }
};

template <class Format>
concept HasCodebook = requires {
  Format::kCodebook;
};

template <HasCodebook Format, int kZero = Format::kZero>
inline constexpr auto kEntries = Format::kCodebook.expanded(kZero);

template <class Format>
inline constexpr int kCodebookBytes = 0;
template <HasCodebook Format>
inline constexpr int kCodebookBytes<Format> = sizeof(typename decltype(Format::kCodebook)::Entries);

// gguf/cuda/look_up.cuh has overloads of these three.
template <class Format, class Row>
auto entry_at(Row /*row*/, uint32_t index) {
  return kEntries<Format>[index];
}

// An index whose low byte is byte i of the two at `at`, and whose high one is a byte of `uppers`.
template <class Row>
uint32_t index_from(Row row, int at, unsigned i, uint32_t uppers, unsigned which) {
  return row.byte(at + i) | (uppers >> 8 * which & 255) << 8;
}

// Mirrors the quants that have a sign at kZero, which is a power of two above their magnitudes.
template <int kZero, class Block, class Word>
Word with_signs(Block /*block*/, Word quants, Word signs) {
  return quants - 2 * (quants & signs & (kZero - 1) * 0x01010101u);
}

// For the half of a group whose word at `at` has four sets of 7 signs.
template <class Block>
OPKILN_HOST_DEVICE auto signs_in(Block block, int at, unsigned half) {
  return block.even_signs(
      [=](auto row, unsigned i) { return row.word(at) >> (14 * half + 7 * i); });
}

// An IQ1 value is -1, 0 or 1, plus or minus an eighth. Its codebook has the higher one, in eighths.
template <class Format, class Row>
OPKILN_HOST_DEVICE uint64_t iq1_entry(Row row, uint32_t index, uint32_t is_lower) {
  return entry_at<Format>(row, index) - is_lower * 0x0202020202020202;
}

// The float16 scale times 2n + 1 of `unit`.
template <class Block, class Word>
OPKILN_HOST_DEVICE ScaleMinFor<Block> odd_multiple(Block block, Word n, float unit) {
  return {block.half(0) * (2 * unit) * (block.real(n) + 0.5F)};
}

}  // namespace opkiln::kernels::gguf
