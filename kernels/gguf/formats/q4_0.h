// A float16 scale, then 16 bytes: the low nibbles are the first k16 and the high ones the second.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q4_0 {
  static constexpr const char* kName = "Q4_0";
  static constexpr int kId = 2, kValues = 32, kBytes = 18;
  static constexpr int kQuantBits = 4, kZero = 8, kGroup = 32;
  static constexpr bool kHasMin = false;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return field<4>(block.bytes(2), 4 * k16);
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned /*group*/) {
    return {block.half(0)};
  }
};

}  // namespace opkiln::kernels::gguf
