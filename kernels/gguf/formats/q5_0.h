// A float16 scale, the fifth bit of each code, then nibbles as in Q4_0.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q5_0 {
  static constexpr const char* kName = "Q5_0";
  static constexpr int kId = 6, kValues = 32, kBytes = 22;
  static constexpr int kCodeBits = 5, kZero = 16, kGroup = 32;
  static constexpr bool kHasOffset = false;

  template <class Block>
  OPKILN_SHARED static auto codes(Block block, unsigned run) {
    return field<4>(block.bytes(6), 4 * run) | block.bits(2 + 2 * run) << 4;
  }

  template <class Block>
  OPKILN_SHARED static FactorsFor<Block> factors(Block block, unsigned /*group*/) {
    return {block.half(0)};
  }
};

}  // namespace opkiln::kernels::gguf
