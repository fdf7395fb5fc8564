// Bytes 0-1: the float16 scale. Bytes 2-65: for each 8 values, an index of 9 bits and then 7 signs.
// Bytes 66-73: for each group a nibble, its multiple of the scale.
#pragma once

#include "kernels/gguf/formats/codebook.h"

namespace opkiln::kernels::gguf {

struct IQ2_XS {
  static constexpr const char* kName = "IQ2_XS";
  static constexpr int kId = 17, kValues = 256, kBytes = 74;
  static constexpr int kQuantBits = 7, kZero = 64, kGroup = 16;
  static constexpr bool kHasMin = false, kHasSigns = true;
  static constexpr Codebook<uint64_t, 512> kCodebook{kIQ2_XSLevels, {8, 25, 43}};

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    const auto field = [=](auto row, unsigned i) { return row.halfword(2 + 4 * k16 + 2 * i); };
    const auto positive = block.entries(
        [=](auto row, unsigned i) { return entry_at<IQ2_XS>(row, field(row, i) & 511); });
    return with_signs<kZero>(block, positive, block.even_signs([=](auto row, unsigned i) {
      return field(row, i) >> 9;
    }));
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    return odd_multiple(block, block.halfword(66 + group / 4 * 2) >> group % 4 * 4 & 15, 0.125F);
  }
};

}  // namespace opkiln::kernels::gguf
