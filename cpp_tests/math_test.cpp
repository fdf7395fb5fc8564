#include <gtest/gtest.h>

#include <random>

#include "kernels/math/bits.h"
#include "kernels/math/philox.h"

namespace opkiln::kernels::math {
namespace {

// The known answers that Random123 publishes for Philox4x32-10.
TEST(Philox, GivesThePublishedAnswers) {
  const Bits128 zeros = philox(0, {0, 0});
  EXPECT_EQ(zeros.low, 0xe169c58d'6627e8d5u);
  EXPECT_EQ(zeros.high, 0x9b00dbd8'bc57ac4cu);

  const Bits128 ones = philox(UINT64_MAX, {UINT64_MAX, UINT64_MAX});
  EXPECT_EQ(ones.low, 0x41c83b0e'408f276du);
  EXPECT_EQ(ones.high, 0x6d5451fd'a20bc7c6u);

  const Bits128 pi = philox(0x299f31d0'a4093822u, {0x85a308d3'243f6a88u, 0x03707344'13198a2eu});
  EXPECT_EQ(pi.low, 0x94fdcceb'd16cfe09u);
  EXPECT_EQ(pi.high, 0x24126ea1'5001e420u);
}

TEST(OrderedKey, OrdersAsFloatsDo) {
  const float rising[] = {-kInfinity, -kLargestFloat, -1,       -1e-45f, 0, 1e-45f,
                          1,          kLargestFloat,  kInfinity};
  uint32_t last = ordered_key(-kNan);
  for (const float value : rising) {
    EXPECT_GT(ordered_key(value), last);
    EXPECT_EQ(value_of_key(ordered_key(value)), value);
    last = ordered_key(value);
  }
  EXPECT_GT(ordered_key(kNan), last);
  EXPECT_EQ(ordered_key(-0.0f), ordered_key(0.0f));
}

TEST(SubtractDown, IsTheLargestFloatNotAboveTheDifference) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (int i = 0; i < 100000; ++i) {
    const float a = std::ldexp(normal(random), i % 17);
    const float b = std::ldexp(normal(random), i % 13);
    const long double exact = static_cast<long double>(a) - b;
    ASSERT_LE(subtract_down(a, b), exact);
    ASSERT_GT(std::nextafter(subtract_down(a, b), kInfinity), exact);
  }
  EXPECT_EQ(subtract_down(1, -kInfinity), kInfinity);
  EXPECT_EQ(subtract_down(1, 1e-45f), std::nextafter(1.0f, 0.0f));
}

}  // namespace
}  // namespace opkiln::kernels::math
