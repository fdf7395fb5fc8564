// Q4_K with 32 more bytes before the nibbles: bit g of byte i is the fifth bit of value i of group
// g.
#pragma once

#include "kernels/gguf/formats/q4_k.h"

namespace opkiln::kernels::gguf {

struct Q5_K {
  static constexpr const char* kName = "Q5_K";
  static constexpr int kId = 13, kValues = 256, kBytes = 176;
  static constexpr int kCodeBits = 5, kZero = 0, kGroup = 32;
  static constexpr bool kHasOffset = true;

  template <class Block>
  OPKILN_SHARED static auto codes(Block block, unsigned run) {
    return Q4_K::codes(block.skip(32), run) | field<1>(block.bytes(16 + run % 2 * kRun), run / 2)
                                                  << 4;
  }

  template <class Block>
  OPKILN_SHARED static FactorsFor<Block> factors(Block block, unsigned group) {
    return Q4_K::factors(block, group);
  }

  template <class Block>
  OPKILN_SHARED static void factor_pair(Block block, unsigned pair, Factors* two) {
    Q4_K::factor_pair(block, pair, two);
  }
};

}  // namespace opkiln::kernels::gguf
