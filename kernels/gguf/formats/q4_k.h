// Eight groups of 32 values. Each has a six-bit multiple s of the float16 `d` as its scale, and a
// multiple m of `dmin` as its min.
//
//   byte        0-1  2-3   4-7           8-11          12-15          16-47     ...  112-143
//   upper bits  d    dmin  s4-7 (top 2)  m4-7 (top 2)  m4-7 (low 4)   group 1        group 7
//   lower bits             s0-3          m0-3          s4-7 (low 4)   group 0        group 6
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q4_K {
  static constexpr const char* kName = "Q4_K";
  static constexpr int kId = 12, kValues = 256, kBytes = 144;
  static constexpr int kQuantBits = 4, kZero = 0, kGroup = 32;
  static constexpr bool kHasMin = true;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return field<4>(block.bytes(16 + k16 / 4 * 32 + k16 % 2 * kK16), k16 / 2 % 2 * 4);
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    const auto multiple = [&](int which) {
      const auto four =
          multiples(group / 4 == 0, block.word(4 + 4 * which), block.word(12) >> 4 * which);
      return block.real(four >> (group % 4 * 8) & 255);
    };
    return scale_min_of(block, multiple(0), multiple(1));
  }

  template <class Block>
  OPKILN_HOST_DEVICE static void two_scale_mins(Block block, unsigned pair, ScaleMin* two) {
    const int at = 4 + pair % 2 * 2;
    const uint32_t nibbles = block.halfword(at + 8);
    const uint32_t four =
        multiples(pair < 2, block.two_halfwords(at, at + 4), nibbles | nibbles << 12);
    for (int i = 0; i < 2; ++i)
      two[i] = scale_min_of(block, block.real_byte(four, i), block.real_byte(four, 2 + i));
  }

 private:
  // One in each byte, from bytes of the first two words and the nibbles that go with them.
  template <class Word>
  OPKILN_HOST_DEVICE static Word multiples(bool is_first_half, Word own, Word nibbles) {
    const Word later = field<4>(nibbles, 0) | field<2>(own, 6) << 4;
    return is_first_half ? field<6>(own, 0) : later;
  }

  template <class Block, class Real>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min_of(Block block, Real of_scale,
                                                            Real of_minimum) {
    return {block.half(0) * of_scale, -block.half(2) * of_minimum};
  }
};

}  // namespace opkiln::kernels::gguf
