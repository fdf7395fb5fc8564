// Bytes 0-127: two halves of 64 bytes, whose low nibbles come before their high ones.
// Bytes 128-191: the upper two bits of each code, laid out as Q2_K's codes are.
// Bytes 192-207: for each group a signed multiple of the scale.
// Bytes 208-209: the float16 scale.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q6_K {
  static constexpr const char* kName = "Q6_K";
  static constexpr int kId = 14, kValues = 256, kBytes = 210;
  static constexpr int kCodeBits = 6, kZero = 32, kGroup = 16;
  static constexpr bool kHasOffset = false;

  template <class Block>
  OPKILN_SHARED static auto codes(Block block, unsigned run) {
    const auto low = field<4>(block.bytes(run / 8 * 64 + run % 4 * kRun), run / 4 % 2 * 4);
    return low | field<2>(block.bytes(128 + run / 8 * 32 + run % 2 * kRun), run / 2 % 4 * 2) << 4;
  }

  template <class Block>
  OPKILN_SHARED static FactorsFor<Block> factors(Block block, unsigned group) {
    return {block.half(208) * block.signed_byte(192 + group)};
  }
};

}  // namespace opkiln::kernels::gguf
