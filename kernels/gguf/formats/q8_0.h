// A float16 scale, then 32 signed bytes.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q8_0 {
  static constexpr const char* kName = "Q8_0";
  static constexpr int kId = 8, kValues = 32, kBytes = 34;
  static constexpr int kQuantBits = 8, kZero = 128, kGroup = 32;
  static constexpr bool kHasMin = false;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return block.bytes(2 + kK16 * k16) ^ 0x80808080u;
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned /*group*/) {
    return {block.half(0)};
  }
};

}  // namespace opkiln::kernels::gguf
