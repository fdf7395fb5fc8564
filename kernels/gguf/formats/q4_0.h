// A float16 scale, then 16 bytes: the low nibbles are the first run and the high ones the second.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q4_0 {
  static constexpr const char* kName = "Q4_0";
  static constexpr int kId = 2, kValues = 32, kBytes = 18;
  static constexpr int kCodeBits = 4, kZero = 8, kGroup = 32;
  static constexpr bool kHasOffset = false;

  template <class Block>
  OPKILN_SHARED static auto codes(Block block, unsigned run) {
    return field<4>(block.bytes(2), 4 * run);
  }

  template <class Block>
  OPKILN_SHARED static FactorsFor<Block> factors(Block block, unsigned /*group*/) {
    return {block.half(0)};
  }
};

}  // namespace opkiln::kernels::gguf
