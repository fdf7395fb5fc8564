// A float16 scale and offset, the fifth bit of each code, then nibbles as in Q4_0.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q5_1 {
  static constexpr const char* kName = "Q5_1";
  static constexpr int kId = 7, kValues = 32, kBytes = 24;
  static constexpr int kCodeBits = 5, kZero = 0, kGroup = 32;
  static constexpr bool kHasOffset = true;

  template <class Block>
  OPKILN_SHARED static auto codes(Block block, unsigned run) {
    return field<4>(block.bytes(8), 4 * run) | block.bits(4 + 2 * run) << 4;
  }

  template <class Block>
  OPKILN_SHARED static FactorsFor<Block> factors(Block block, unsigned /*group*/) {
    return {block.half(0), block.half(2)};
  }
};

}  // namespace opkiln::kernels::gguf
