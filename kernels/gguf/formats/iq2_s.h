// Bytes 0-1: the float16 scale. Bytes 2-33: for each 8 values, the low byte of an index.
// Bytes 34-65: the signs. Bytes 66-73: the two upper bits of each index.
// Bytes 74-81: for each group a nibble, its multiple of the scale.
#pragma once

#include "kernels/gguf/formats/codebook.h"

namespace opkiln::kernels::gguf {

struct IQ2_S {
  static constexpr const char* kName = "IQ2_S";
  static constexpr int kId = 22, kValues = 256, kBytes = 82;
  static constexpr int kQuantBits = 7, kZero = 64, kGroup = 16;
  static constexpr bool kHasMin = false;
  static constexpr auto kCodebook = expanded<uint64_t>(kIQ2_SLevels, kIq2Magnitudes);

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    const auto magnitudes = block.entries([=](auto row, unsigned i) {
      const unsigned entry = 2 * k16 + i;
      return kCodebook[row.byte(2 + entry) | (row.byte(66 + entry / 4) >> entry % 4 * 2 & 3) << 8];
    });
    return with_signs<kZero>(magnitudes, block.bits(34 + 2 * k16));
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    return odd_multiple(block, block.word(74 + group / 8 * 4) >> group % 8 * 4 & 15, 0.125F);
  }
};

}  // namespace opkiln::kernels::gguf
