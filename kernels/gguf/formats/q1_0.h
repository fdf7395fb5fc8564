// A float16 scale, then a bit for each value: 1 for the scale, and 0 for its negative.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q1_0 {
  static constexpr const char* kName = "Q1_0";
  static constexpr int kId = 41, kValues = 128, kBytes = 18;
  static constexpr int kQuantBits = 2, kZero = 1, kGroup = 32;
  static constexpr bool kHasMin = false;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return block.bits(2 + 2 * k16) << 1;
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned /*group*/) {
    return {block.half(0)};
  }
};

}  // namespace opkiln::kernels::gguf
