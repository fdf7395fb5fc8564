// Bytes 0-127: two halves of 64 bytes, whose low nibbles come before their high ones.
// Bytes 128-191: the upper two bits of each quant, laid out as Q2_K's quants are.
// Bytes 192-207: for each group a signed multiple of the scale.
// Bytes 208-209: the float16 scale.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q6_K {
  static constexpr const char* kName = "Q6_K";
  static constexpr int kId = 14, kValues = 256, kBytes = 210;
  static constexpr int kQuantBits = 6, kZero = 32, kGroup = 16;
  static constexpr bool kHasMin = false;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    const auto low = field<4>(block.bytes(k16 / 8 * 64 + k16 % 4 * kK16), k16 / 4 % 2 * 4);
    return low | field<2>(block.bytes(128 + k16 / 8 * 32 + k16 % 2 * kK16), k16 / 2 % 4 * 2) << 4;
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    return {block.half(208) * block.signed_byte(192 + group)};
  }
};

}  // namespace opkiln::kernels::gguf
