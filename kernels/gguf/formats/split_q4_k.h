// Q4_K in a split form, which no file holds. A block is 16 bytes of nibbles as in Q4_0. Its float16
// scale and minimum are in arrays of their own.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct SplitQ4_K {
  static constexpr int kValues = 32, kBytes = 16, kZero = 0;
  static constexpr bool kHasMin = true;

  template <class Block>
  OPKILN_HOST_DEVICE static auto quants(Block block, unsigned k16) {
    return field<4>(block.bytes(0), 4 * k16);
  }

  OPKILN_HOST_DEVICE static ScaleMin scale_min(float scale, float minimum) {
    return {scale, -minimum};
  }
};

}  // namespace opkiln::kernels::gguf
