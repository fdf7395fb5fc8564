// Bytes 0-1: the float16 scale. Bytes 2-65: an index for each 4 values.
// Bytes 66-97: for each group a word of signs and a multiple, as in IQ2_XXS.
#pragma once

#include "kernels/gguf/formats/codebook.h"

namespace opkiln::kernels::gguf {

struct IQ3_XXS {
  static constexpr const char* kName = "IQ3_XXS";
  static constexpr int kId = 18, kValues = 256, kBytes = 98;
  static constexpr int kQuantBits = 7, kZero = 64, kGroup = 32;
  static constexpr bool kHasMin = false, kHasSigns = true;
  static constexpr Codebook<uint32_t, 256> kCodebook{kIQ3_XXSLevels,
                                                     {4, 12, 20, 28, 36, 44, 52, 62}};

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    const auto positive = block.entries(
        [=](auto row, unsigned i) { return entry_at<IQ3_XXS>(row, row.byte(2 + 4 * k16 + i)); });
    return with_signs<kZero>(block, positive, signs_in(block, 66 + k16 / 2 * 4, k16 % 2));
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    return odd_multiple(block, block.halfword(68 + 4 * group) >> 12, 0.25F);
  }
};

}  // namespace opkiln::kernels::gguf
