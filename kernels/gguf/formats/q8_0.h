// A float16 scale, then 32 signed bytes.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q8_0 {
  static constexpr const char* kName = "Q8_0";
  static constexpr int kId = 8, kValues = 32, kBytes = 34;
  static constexpr int kCodeBits = 8, kZero = 128, kGroup = 32;
  static constexpr bool kHasOffset = false;

  template <class Block>
  OPKILN_SHARED static auto codes(Block block, unsigned run) {
    return block.bytes(2 + kRun * run) ^ 0x80808080u;
  }

  template <class Block>
  OPKILN_SHARED static FactorsFor<Block> factors(Block block, unsigned /*group*/) {
    return {block.half(0)};
  }
};

}  // namespace opkiln::kernels::gguf
