// A float16 scale and min, then nibbles as in Q4_0.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q4_1 {
  static constexpr const char* kName = "Q4_1";
  static constexpr int kId = 3, kValues = 32, kBytes = 20;
  static constexpr int kQuantBits = 4, kZero = 0, kGroup = 32;
  static constexpr bool kHasMin = true;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return field<4>(block.bytes(4), 4 * k16);
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned /*group*/) {
    return {block.half(0), block.half(2)};
  }
};

}  // namespace opkiln::kernels::gguf
