// A scale of 2^(byte - 127), then 16 bytes of FP4 (E2M1) values, laid out as Q4_0's quants are.
#pragma once

#include "kernels/gguf/formats/levels.h"

namespace opkiln::kernels::gguf {

// 12 plus twice each FP4 value: 0, 0.5, 1, 1.5, 2, 3, 4, 6, and their negatives.
OPKILN_HOST_DEVICE Levels fp4_levels() { return {0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608}; }

struct MXFP4 {
  static constexpr const char* kName = "MXFP4";
  static constexpr int kId = 39, kValues = 32, kBytes = 17;
  static constexpr int kQuantBits = 5, kZero = 12, kGroup = 32;
  static constexpr bool kHasMin = false, kHasSigns = true, kHasLevels = true;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return levels_of_16_bytes(block, fp4_levels(), 1, k16);
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned /*group*/) {
    // Half of it, as two factors, since the smallest are subnormal.
    const auto mean = (block.byte(0) + 126) << 22;
    const auto lesser = mean & 0x7f800000u;
    return {block.from_float(lesser) * block.from_float(mean - lesser + mean)};
  }
};

}  // namespace opkiln::kernels::gguf
