// Bytes 0-63: quants of two bits, laid out as Q2_K's are. Bytes 64-65: the float16 scale.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct TQ2_0 {
  static constexpr const char* kName = "TQ2_0";
  static constexpr int kId = 35, kValues = 256, kBytes = 66;
  static constexpr int kQuantBits = 2, kZero = 1, kGroup = 32;
  static constexpr bool kHasMin = false;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return field<2>(block.bytes(k16 / 8 * 32 + k16 % 2 * kK16), k16 / 2 % 4 * 2);
  }

  template <class Block>
  OPKILN_HOST_DEVICE static ScaleMinFor<Block> scale_min(Block block, unsigned /*group*/) {
    return {block.half(64)};
  }
};

}  // namespace opkiln::kernels::gguf
