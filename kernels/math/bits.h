// Exact operations on the bits of floats and 64-bit integers.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/core/portability.h"

namespace opkiln::kernels::math {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kLargestFloat = std::numeric_limits<float>::max();

inline constexpr uint32_t kMantissaMask = 0x7fffff;

OPKILN_HOST_DEVICE uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
OPKILN_HOST_DEVICE float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

// An integer that orders as the float does. Both zeros share a key; NaNs lie past the infinities.
OPKILN_HOST_DEVICE uint32_t ordered_key(float value) {
  const uint32_t bits = bits_of(value + 0.0f);
  return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000u);
}

OPKILN_HOST_DEVICE float value_of_key(uint32_t key) {
  return float_of((key & 0x80000000u) != 0 ? key ^ 0x80000000u : ~key);
}

// For exponents from -126 to 127.
OPKILN_HOST_DEVICE float power_of_two(int exponent) {
  return float_of(static_cast<uint32_t>(exponent + 127) << 23);
}

// floor(log2(|value|)) for a normal value; -127 for zero and denormals, 128 for Inf and NaN.
OPKILN_HOST_DEVICE int exponent_of(float value) {
  return static_cast<int>((bits_of(value) >> 23) & 0xffu) - 127;
}

// The 24-bit significand, as an integer, of the positive float that has these bits.
OPKILN_HOST_DEVICE uint32_t significand_of(uint32_t bits) {
  constexpr uint32_t kLeadingOne = kMantissaMask + 1;  // which a denormal lacks
#ifdef __CUDA_ARCH__
  return __viaddmin_u32(bits | ~kMantissaMask, 2 * kLeadingOne, bits);  // one instruction fewer
#else
  return min((bits & kMantissaMask) | kLeadingOne, bits);
#endif
}

// a - b, rounded toward -infinity. Comparing the result with any float, by >=, gives the answer
// that exact arithmetic would.
OPKILN_HOST_DEVICE float subtract_down(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fsub_rd(a, b);
#else
  const float nearest = a - b;
  const float b_part = a - nearest;
  const float error = (a - (nearest + b_part)) + (b_part - b);  // Knuth's two-sum
  return value_of_key(ordered_key(nearest) - (error < 0.0f ? 1 : 0));
#endif
}

OPKILN_HOST_DEVICE int bit_width(uint64_t value) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(static_cast<long long>(value));
#else
  return static_cast<int>(std::bit_width(value));
#endif
}

// floor(a * b / 2^64).
OPKILN_HOST_DEVICE uint64_t multiply_high(uint64_t a, uint64_t b) {
#ifdef __CUDA_ARCH__
  return __umul64hi(a, b);
#else
  return static_cast<uint64_t>((static_cast<unsigned __int128>(a) * b) >> 64);
#endif
}

// The nearest integer to a value in [0, 2^63).
OPKILN_HOST_DEVICE uint64_t round_to_integer(float value) {
#ifdef __CUDA_ARCH__
  return __float2ull_rn(value);
#else
  constexpr float kFirstWhole = 0x1p23f;  // from here on, floats are integers
  const float whole = value < kFirstWhole ? (value + kFirstWhole) - kFirstWhole : value;
  return static_cast<uint64_t>(static_cast<int64_t>(whole));
#endif
}

// The same for a value below 2^31.
OPKILN_HOST_DEVICE uint32_t round_to_small_integer(float value) {
#ifdef __CUDA_ARCH__
  return __float2uint_rn(value);
#else
  return static_cast<uint32_t>(round_to_integer(value));
#endif
}

}  // namespace opkiln::kernels::math
