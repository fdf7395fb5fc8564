// Bytes 0-3: the float16 scale and minimum.
// Bytes 4-15: for each group a six-bit multiple of both. Groups 0-3 have theirs in the low bits of
// the first two words. Groups 4-7 have a nibble of the third word and the bits that are left.
// Bytes 16-143: four times 32 bytes, with one group in the low nibbles and the next in the high.
#pragma once

#include "kernels/math/gguf/block.h"

namespace opkiln::kernels::math::gguf {

struct Q4_K {
  static constexpr const char* kName = "Q4_K";
  static constexpr int kId = 12, kValues = 256, kBytes = 144;
  static constexpr int kCodeBits = 4, kZero = 0, kGroup = 32;
  static constexpr bool kHasOffset = true;

  template <class Block>
  OPKILN_SHARED static auto codes(Block block, unsigned run) {
    return field<4>(block.bytes(16 + run / 4 * 32 + run % 2 * kRun), run / 2 % 2 * 4);
  }

  template <class Block>
  OPKILN_SHARED static FactorsFor<Block> factors(Block block, unsigned group) {
    const auto multiple = [&](int which) {
      const auto own = block.word(4 + 4 * which);
      const auto later = field<4>(block.word(12), 4 * which) | field<2>(own, 6) << 4;
      const auto four = group / 4 == 0 ? field<6>(own, 0) : later;
      return block.real(four >> (group % 4 * 8) & 255);
    };
    return {block.half(0) * multiple(0), -block.half(2) * multiple(1)};
  }
};

}  // namespace opkiln::kernels::math::gguf
