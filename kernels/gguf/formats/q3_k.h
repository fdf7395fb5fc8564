// Bytes 0-31: bit b of byte i is the third bit of value 32 * b + i.
// Bytes 32-95: the lower two bits, as in Q2_K.
// Bytes 96-107: for each group a six-bit multiple of the scale, less 32. Eight bytes of nibbles
// come first, then four of bit pairs. Bytes 108-109: the float16 scale.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q3_K {
  static constexpr const char* kName = "Q3_K";
  static constexpr int kId = 11, kValues = 256, kBytes = 110;
  static constexpr int kQuantBits = 3, kZero = 4, kGroup = 16;
  static constexpr bool kHasMin = false;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    const auto low = field<2>(block.bytes(32 + k16 / 8 * 32 + k16 % 2 * kK16), k16 / 2 % 4 * 2);
    return low | field<1>(block.bytes(k16 % 2 * kK16), k16 / 2) << 2;
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    const auto low = block.byte(96 + group % 8) >> (group / 8 * 4) & 15;
    const auto high = block.byte(104 + group % 4) >> (group / 4 * 2) & 3;
    return {block.half(108) * block.signed_real((low | high << 4) - 32)};
  }
};

}  // namespace opkiln::kernels::gguf
