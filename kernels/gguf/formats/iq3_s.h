// Bytes 0-1: the float16 scale. Bytes 2-65: for each 4 values, the low byte of an index.
// Bytes 66-73: the upper bit of each index. Bytes 74-105: the signs.
// Bytes 106-109: for each group a nibble, its multiple of the scale.
#pragma once

#include "kernels/gguf/formats/codebook.h"

namespace opkiln::kernels::gguf {

struct IQ3_S {
  static constexpr const char* kName = "IQ3_S";
  static constexpr int kId = 21, kValues = 256, kBytes = 110;
  static constexpr int kQuantBits = 5, kZero = 16, kGroup = 32;
  static constexpr bool kHasMin = false, kHasSigns = true;
  static constexpr Codebook<uint32_t, 512> kCodebook{kIQ3_SLevels, {1, 3, 5, 7, 9, 11, 13, 15}};

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    const auto positive = block.entries([=](auto row, unsigned i) {
      const uint32_t uppers = row.halfword(66 + k16 / 4 * 2) >> (k16 % 2 * 4 + i);
      const uint32_t upper = uppers >> k16 / 2 % 2 * 8 & 1;
      return entry_at<IQ3_S>(row, row.byte(2 + 4 * k16 + i) + 256 * upper);
    });
    return with_signs<kZero>(block, positive, block.signs(74 + 2 * k16));
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    return odd_multiple(block, block.word(106) >> 4 * group & 15, 1);
  }
};

}  // namespace opkiln::kernels::gguf
