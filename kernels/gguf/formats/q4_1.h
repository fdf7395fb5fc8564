// A float16 scale and offset, then nibbles as in Q4_0.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q4_1 {
  static constexpr const char* kName = "Q4_1";
  static constexpr int kId = 3, kValues = 32, kBytes = 20;
  static constexpr int kCodeBits = 4, kZero = 0, kGroup = 32;
  static constexpr bool kHasOffset = true;

  template <class Block>
  OPKILN_SHARED static auto codes(Block block, unsigned run) {
    return field<4>(block.bytes(4), 4 * run);
  }

  template <class Block>
  OPKILN_SHARED static FactorsFor<Block> factors(Block block, unsigned /*group*/) {
    return {block.half(0), block.half(2)};
  }
};

}  // namespace opkiln::kernels::gguf
