// Laid out as Q4_0, but a nibble picks one of 16 unevenly spaced levels.
#pragma once

#include "kernels/gguf/formats/levels.h"

namespace opkiln::kernels::gguf {

// 128 more than -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89 and 113.
OPKILN_HOST_DEVICE Levels iq4_levels() { return {0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5}; }

struct IQ4_NL {
  static constexpr const char* kName = "IQ4_NL";
  static constexpr int kId = 20, kValues = 32, kBytes = 18;
  static constexpr int kQuantBits = 8, kZero = 128, kGroup = 32;
  static constexpr bool kHasMin = false, kHasLevels = true;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return levels_of_16_bytes(block, iq4_levels(), 2, k16);
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned /*group*/) {
    return {block.half(0)};
  }
};

}  // namespace opkiln::kernels::gguf
