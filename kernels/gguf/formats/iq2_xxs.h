// Bytes 0-1: the float16 scale. Then 8 bytes for each group: four indices, and a word with four
// sets of 7 signs and, in its top 4 bits, the group's multiple of the scale.
#pragma once

#include "kernels/gguf/formats/codebook.h"

namespace opkiln::kernels::gguf {

struct IQ2_XXS {
  static constexpr const char* kName = "IQ2_XXS";
  static constexpr int kId = 16, kValues = 256, kBytes = 66;
  static constexpr int kQuantBits = 7, kZero = 64, kGroup = 32;
  static constexpr bool kHasMin = false, kHasSigns = true;
  static constexpr Codebook<uint64_t, 256> kCodebook{kIQ2_XXSLevels, {8, 25, 43}};

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    const int at = 2 + k16 / 2 * 8;
    const auto positive = block.entries([=](auto row, unsigned i) {
      return entry_at<IQ2_XXS>(row, row.byte(at + k16 % 2 * 2 + i));
    });
    return with_signs<kZero>(block, positive, signs_in(block, at + 4, k16 % 2));
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    return odd_multiple(block, block.halfword(8 + 8 * group) >> 12, 0.125F);
  }
};

}  // namespace opkiln::kernels::gguf
