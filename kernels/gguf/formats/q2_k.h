// Bytes 0-15: for each group, a multiple of the scale (low nibble) and of the minimum (high).
// Bytes 16-79: two halves of 32 bytes. Bit pair p of byte i is value 32 * p + i of that half.
// Bytes 80-83: the float16 scale and minimum.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q2_K {
  static constexpr const char* kName = "Q2_K";
  static constexpr int kId = 10, kValues = 256, kBytes = 84;
  static constexpr int kQuantBits = 2, kZero = 0, kGroup = 16;
  static constexpr bool kHasMin = true;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return field<2>(block.bytes(16 + k16 / 8 * 32 + k16 % 2 * kK16), k16 / 2 % 4 * 2);
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    const auto multiples = block.byte(group);
    return {block.half(80) * block.real(multiples & 15),
            -block.half(82) * block.real(multiples >> 4)};
  }
};

}  // namespace opkiln::kernels::gguf
