// Bytes 0-31: for each 8 values, the low byte of an index.
// Bytes 32-47: for each 8 values a nibble: three upper bits of the index, and one that lowers them.
// Bytes 48-55: four times 16 bits, each with four groups' multiples of three bits, and above them a
// nibble of the float16 scale.
#pragma once

#include "kernels/gguf/formats/codebook.h"

namespace opkiln::kernels::gguf {

struct IQ1_M {
  static constexpr const char* kName = "IQ1_M";
  static constexpr int kId = 29, kValues = 256, kBytes = 56;
  static constexpr int kQuantBits = 5, kZero = 9, kGroup = 16;
  static constexpr bool kHasMin = false;
  static constexpr Codebook<uint64_t, 2048> kCodebook{kIQ1_SLevels, {-7, 1, 9}};

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return block.entries([=](auto row, unsigned i) {
      const uint32_t nibbles = row.word(32 + k16 / 4 * 4) >> 4 * i;
      const uint32_t index = index_from(row, 2 * k16, i, field<3>(nibbles, 0), k16 % 4);
      return iq1_entry<IQ1_M>(row, index, nibbles >> (k16 % 4 * 8 + 3) & 1);
    });
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    const auto scale_byte = [](auto word) { return (word >> 12 & 15) | (word >> 24 & 0xf0); };
    const auto scale =
        block.from_half(scale_byte(block.word(48)) | scale_byte(block.word(52)) << 8);
    const auto multiple = block.halfword(48 + group / 4 * 2) >> group % 4 * 3 & 7;
    return {scale * 0.25F * (block.real(multiple) + 0.5F)};
  }
};

}  // namespace opkiln::kernels::gguf
