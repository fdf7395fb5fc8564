// Bytes 0-3: each group's scale, as an unsigned FP8 (E4M3) whose NaN counts as 0. Then 8 bytes for
// each group: the low nibbles are its first FP4 values, and the high ones the others.
#pragma once

#include "kernels/gguf/formats/mxfp4.h"

namespace opkiln::kernels::gguf {

struct NVFP4 {
  static constexpr const char* kName = "NVFP4";
  static constexpr int kId = 40, kValues = 64, kBytes = 36;
  static constexpr int kQuantBits = 5, kZero = 12, kGroup = 16;
  static constexpr bool kHasMin = false, kHasSigns = true, kHasLevels = true;
  static constexpr bool kPairsHalves = true;  // a byte has a value from each half of a k16

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return levels_of_8_bytes(block, fp4_levels(), 4 + 8 * k16);
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    // All four at once: only a byte that is not 127 gets a top bit here.
    const auto flipped = block.word(0) ^ 0x7f7f7f7fu;
    const auto tops = ((field<7>(flipped, 0) + 0x7f7f7f7fu) | flipped) & 0x80808080u;
    const auto numbers = block.word(0) & (tops - (tops >> 7));
    // The exponent and mantissa, in the place of a float16's, are 2^-8 of the scale.
    return {block.from_half((numbers >> 8 * group & 127) << 7) * 128.0F};
  }
};

}  // namespace opkiln::kernels::gguf
