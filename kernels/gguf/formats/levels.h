// For formats in which a nibble picks one of 16 levels. gguf/cuda/look_up.cuh has overloads that
// look the nibbles up where they lie.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

// Sixteen quants, the first in the lowest byte of the first word. The first eight are below 128,
// and the others are all below 128 or all above.
struct Levels {
  uint32_t words[4];
};

// The k16 in the low nibbles, or the high ones, of the 16 bytes at `at`.
template <class Block>
auto levels_of_16_bytes(Block block, Levels levels, int at, unsigned is_high) {
  return block.look_up(levels, field<4>(block.bytes(at), 4 * is_high));
}

// The k16 in the low nibbles, and then the high ones, of the 8 bytes at `at`.
template <class Block>
auto levels_of_8_bytes(Block block, Levels levels, int at) {
  return block.look_up(levels, block.entries([=](auto row, unsigned i) {
    return field<4>(row.word(at + i % 2 * 4), i / 2 * 4);
  }));
}

}  // namespace opkiln::kernels::gguf
