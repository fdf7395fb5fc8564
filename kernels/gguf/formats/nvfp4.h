// Bytes 0-3: each group's scale, as an unsigned FP8 (E4M3) whose NaN counts as 0. Then 8 bytes for
// each group: the low nibbles are its first FP4 values, and the high ones the others.
#pragma once

#include "kernels/gguf/formats/mxfp4.h"

namespace opkiln::kernels::gguf {

struct NVFP4 {
  static constexpr const char* kName = "NVFP4";
  static constexpr int kId = 40, kValues = 64, kBytes = 36;
  static constexpr int kQuantBits = 5, kZero = 12, kGroup = 16;
  static constexpr bool kHasMin = false;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return fp4_levels(block, block.entries([=](auto row, unsigned i) {
      return field<4>(row.word(4 + 8 * k16 + i % 2 * 4), i / 2 * 4);
    }));
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned group) {
    const auto byte = block.byte(group);
    const auto is_number = ((byte ^ 127) + 255) >> 8;
    // Its exponent and mantissa, in the place of a float16's, are 2^-8 of it.
    return {block.from_half(((byte & 127) << 7) * is_number) * 128.0F};
  }
};

}  // namespace opkiln::kernels::gguf
