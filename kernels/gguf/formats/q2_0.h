// A float16 scale, then 16 bytes with the quants of four neighbouring values each.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Q2_0 {
  static constexpr const char* kName = "Q2_0";
  static constexpr int kId = 42, kValues = 64, kBytes = 18;
  static constexpr int kQuantBits = 2, kZero = 1, kGroup = 32;
  static constexpr bool kHasMin = false;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return block.entries([=](auto row, unsigned i) {
      const uint32_t four = row.byte(2 + 4 * k16 + i);
      return ((four & 0x33) * 0x1001 | (four & 0xcc) * 0x40040) & 0x03030303u;
    });
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned /*group*/) {
    return {block.half(0)};
  }
};

}  // namespace opkiln::kernels::gguf
