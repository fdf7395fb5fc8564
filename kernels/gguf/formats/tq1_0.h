// Each byte is a fraction of 256 whose first digits in base 3 are quants. Bytes 0-31 have five
// digits each, the first digits of all coming first; then bytes 32-47 likewise, and bytes 48-51
// with four. Bytes 52-53: the float16 scale.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct TQ1_0 {
  static constexpr const char* kName = "TQ1_0";
  static constexpr int kId = 34, kValues = 256, kBytes = 54;
  static constexpr int kQuantBits = 2, kZero = 1, kGroup = 32;
  static constexpr bool kHasMin = false;

  template <class Word>
  OPKILN_HOST_DEVICE static Word digits(Word bytes, unsigned place) {
    const uint32_t power = place == 4 ? 81 : 0x1b090301 >> 8 * place & 255;
    const auto of_two = [=](Word two) {
      return ((two & 0x00ff00ffu) * power & 0x00ff00ffu) * 3 & 0x03000300u;
    };
    return of_two(bytes) >> 8 | of_two(bytes >> 8);
  }

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    if (k16 < 10) return digits(block.bytes(k16 % 2 * kK16), k16 / 2);
    if (k16 < 15) return digits(block.bytes(32), k16 - 10);
    return block.entries([](auto row, unsigned i) { return digits(row.word(48), i); });
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned /*group*/) {
    return {block.half(52)};
  }
};

}  // namespace opkiln::kernels::gguf
