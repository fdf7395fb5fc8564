// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
#pragma once

#include <cstdint>

#include "kernels/core/portability.h"

namespace opkiln::kernels::math {

struct Bits128 {
  uint64_t low;
  uint64_t high;
};

OPKILN_HOST_DEVICE Bits128 philox(uint64_t key, Bits128 counter) {
  const auto low = [](uint64_t pair) { return static_cast<uint32_t>(pair); };
  const auto high = [](uint64_t pair) { return static_cast<uint32_t>(pair >> 32); };
  const auto join = [](uint32_t first, uint32_t second) { return uint64_t{second} << 32 | first; };
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53u} * low(counter.low);
    const uint64_t second = uint64_t{0xCD9E8D57u} * low(counter.high);
    counter = {join(high(second) ^ high(counter.low) ^ low(key), low(second)),
               join(high(first) ^ high(counter.high) ^ high(key), low(first))};
    key = join(low(key) + 0x9E3779B9u, high(key) + 0xBB67AE85u);
  }
  return counter;
}

}  // namespace opkiln::kernels::math
