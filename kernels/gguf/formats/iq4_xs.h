// Bytes 0-1: the float16 scale.
// Bytes 2-7: for each group a six-bit multiple of it, less 32. Eight bit pairs come first, which
// are the upper bits, then eight nibbles. Bytes 8-135: for each group, 16 bytes as in IQ4_NL.
#pragma once

#include "kernels/gguf/formats/iq4_nl.h"

namespace opkiln::kernels::gguf {

struct IQ4_XS {
  static constexpr const char* kName = "IQ4_XS";
  static constexpr int kId = 23, kValues = 256, kBytes = 136;
  static constexpr int kQuantBits = 8, kZero = 128, kGroup = 32;
  static constexpr bool kHasMin = false, kHasLevels = true;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return levels_of_16_bytes(block, iq4_levels(), 8 + k16 / 2 * kK16, k16 % 2);
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    const auto low = block.word(4) >> (4 * group) & 15;
    const auto high = block.word(0) >> (16 + 2 * group) & 3;
    return {block.half(0) * block.signed_real((low | high << 4) - 32)};
  }
};

}  // namespace opkiln::kernels::gguf
