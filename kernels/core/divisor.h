#pragma once

#include <bit>
#include <cstdint>

#include "kernels/core/portability.h"

namespace opkiln::kernels {

// A positive int by which a kernel divides in two instructions instead of about 25. The dividend
// must be an int that is not negative.
class Divisor {
 public:
  Divisor(int value = 1)
      : value_(value),
        shift_(31 + std::bit_width(static_cast<uint32_t>(value - 1))),
        multiplier_(ceil_div<uint64_t>(uint64_t{1} << shift_, value)) {}

  OPKILN_HOST_DEVICE operator int() const { return value_; }

  OPKILN_HOST_DEVICE friend int operator/(int dividend, const Divisor& d) {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(dividend)} * d.multiplier_ >> d.shift_);
  }
  OPKILN_HOST_DEVICE friend int operator%(int dividend, const Divisor& d) {
    return dividend - dividend / d * d.value_;
  }

 private:
  int value_;
  int shift_;
  uint32_t multiplier_;
};

}  // namespace opkiln::kernels
