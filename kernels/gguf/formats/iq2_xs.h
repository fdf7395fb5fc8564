// Bytes 0-1: the float16 scale. Bytes 2-65: for each 8 values, an index of 9 bits and then 7 signs.
// Bytes 66-73: for each group a nibble, its multiple of the scale.
#pragma once

#include "kernels/gguf/formats/codebook.h"

namespace opkiln::kernels::gguf {

struct IQ2_XS {
  static constexpr const char* kName = "IQ2_XS";
  static constexpr int kId = 17, kValues = 256, kBytes = 74;
  static constexpr int kQuantBits = 7, kZero = 64, kGroup = 16;
  static constexpr bool kHasMin = false;
  static constexpr auto kCodebook = expanded<uint64_t>(kIQ2_XSLevels, kIq2Magnitudes);

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    const int at = 2 + 4 * k16;
    const auto magnitudes = block.entries(
        [=](auto row, unsigned i) { return kCodebook[row.halfword(at + 2 * i) & 511]; });
    const auto both = block.word(at);
    return with_signs<kZero>(magnitudes, block.spread(with_parity(both >> 9, both >> 25)));
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    return odd_multiple(block, block.word(66 + group / 8 * 4) >> group % 8 * 4 & 15, 0.125F);
  }
};

}  // namespace opkiln::kernels::gguf
