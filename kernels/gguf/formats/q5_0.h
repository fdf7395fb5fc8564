// A float16 scale, the fifth bit of each quant, then nibbles as in Q4_0.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q5_0 {
  static constexpr const char* kName = "Q5_0";
  static constexpr int kId = 6, kValues = 32, kBytes = 22;
  static constexpr int kQuantBits = 5, kZero = 16, kGroup = 32;
  static constexpr bool kHasMin = false;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return field<4>(block.bytes(6), 4 * k16) | block.bits(2 + 2 * k16) << 4;
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned /*group*/) {
    return {block.half(0)};
  }
};

}  // namespace opkiln::kernels::gguf
