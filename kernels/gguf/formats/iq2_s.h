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
  static constexpr bool kHasMin = false, kHasSigns = true;
  static constexpr Codebook<uint64_t, 1024> kCodebook{kIQ2_SLevels, {8, 25, 43}};

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    const auto positive = block.entries([=](auto row, unsigned i) {
      const uint32_t uppers = field<2>(row.halfword(66 + k16 / 4 * 2) >> 2 * i, k16 % 2 * 4);
      return entry_at<IQ2_S>(row, index_from(row, 2 + 2 * k16, i, uppers, k16 / 2 % 2));
    });
    return with_signs<kZero>(block, positive, block.signs(34 + 2 * k16));
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    return odd_multiple(block, block.halfword(74 + group / 4 * 2) >> group % 4 * 4 & 15, 0.125F);
  }
};

}  // namespace opkiln::kernels::gguf
