// Bytes 0-1: the float16 scale. Bytes 2-33: for each 8 values, the low byte of an index.
// Bytes 34-49: for each group 16 bits: the three upper bits of each of its indices, three for its
// multiple of the scale, and one that lowers its values.
#pragma once

#include "kernels/gguf/formats/codebook.h"

namespace opkiln::kernels::gguf {

struct IQ1_S {
  static constexpr const char* kName = "IQ1_S";
  static constexpr int kId = 19, kValues = 256, kBytes = 50;
  static constexpr int kQuantBits = 5, kZero = 9, kGroup = 32;
  static constexpr bool kHasMin = false;
  static constexpr Codebook<uint64_t, 2048> kCodebook{kIQ1_SLevels, {-7, 1, 9}};

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return block.entries([=](auto row, unsigned i) {
      const uint32_t field = row.halfword(34 + k16 / 2 * 2);
      const uint32_t upper = field >> 3 * i >> k16 % 2 * 6 & 7;
      return iq1_entry<IQ1_S>(row, row.byte(2 + 2 * k16 + i) + 256 * upper, field >> 15);
    });
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    return odd_multiple(block, block.halfword(34 + 2 * group) >> 12 & 7, 0.125F);
  }
};

}  // namespace opkiln::kernels::gguf
