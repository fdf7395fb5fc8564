// Q4_K with 32 more bytes before the nibbles: bit g of byte i is the fifth bit of value i of group
// g.
#pragma once

#include "kernels/gguf/formats/q4_k.h"

namespace opkiln::kernels::gguf {

struct Q5_K {
  static constexpr const char* kName = "Q5_K";
  static constexpr int kId = 13, kValues = 256, kBytes = 176;
  static constexpr int kQuantBits = 5, kZero = 0, kGroup = 32;
  static constexpr bool kHasMin = true;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return Q4_K::quants(block.skip(32), k16) | field<1>(block.bytes(16 + k16 % 2 * kK16), k16 / 2)
                                                   << 4;
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    return Q4_K::scale_min(block, group);
  }

  template <class Block>
  OPKILN_HOST_DEVICE static void two_scale_mins(Block block, unsigned pair, ScaleMin* two) {
    Q4_K::two_scale_mins(block, pair, two);
  }
};

}  // namespace opkiln::kernels::gguf
