// The walk planner, and each instruction-set tier that this processor has.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/types.h"
#include "kernels/elementwise/cpu_tier.h"

namespace opkiln::kernels::elementwise {
namespace {

TEST(Walk, MergesAxesThatBothInputsContinue) {
  Walk walk;
  for (const Axis& axis : {Axis{4, {1, 1}}, Axis{1, {99, 99}}, Axis{5, {4, 4}}})
    ASSERT_TRUE(walk.extend(axis));
  EXPECT_TRUE(walk.is_dense());

  ASSERT_TRUE(walk.extend({3, {32, 0}}));
  EXPECT_EQ(walk.rank, 2);
  const Place place = walk.place_of(47);
  EXPECT_EQ(place.offsets[0], 2 * 32 + 7);
  EXPECT_EQ(place.offsets[1], 7);
  EXPECT_EQ(place.run, 13);
}

TEST(Walk, SaysWhenItIsFull) {
  Walk walk;
  for (int axis = 0; axis < kMaxAxes; ++axis) ASSERT_TRUE(walk.extend({2, {3, 3}}));
  EXPECT_FALSE(walk.extend({2, {3, 3}}));
}

// From the definitions, in double and by finite differences, so that no formula is shared.
double expected(Function function, double a, double b) {
  const auto gelu = [](double x) { return x * (1 + std::erf(x / std::sqrt(2.0))) / 2; };
  const auto tanh_gelu = [](double x) {
    return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
  };
  const auto silu = [](double x) { return x / (1 + std::exp(-x)); };
  constexpr double kStep = 2e-4;
  const auto slope = [&](auto f) { return a * (f(b + kStep) - f(b - kStep)) / (2 * kStep); };
  const auto curvature = [&](auto f) {
    return a * (f(b + kStep) - 2 * f(b) + f(b - kStep)) / (kStep * kStep);
  };
  const double values[] = {a + b,
                           a * b,
                           std::max(a, 0.0),
                           b > 0 ? a : 0,
                           1 / (1 + std::exp(-a)),
                           a * b * (1 - b),
                           gelu(a),
                           slope(gelu),
                           curvature(gelu),
                           tanh_gelu(a),
                           slope(tanh_gelu),
                           curvature(tanh_gelu),
                           silu(a) * b,
                           slope(silu),
                           tanh_gelu(a) * b,
                           silu(1.702 * std::min(a, 7.0)) / 1.702 * (std::clamp(b, -7.0, 7.0) + 1),
                           b / (1 + std::exp(-a))};
  static_assert(std::size(values) == static_cast<size_t>(Function::kCount));
  return values[static_cast<int>(function)];
}

class EachTier : public testing::TestWithParam<cpu::Tier> {};

TEST_P(EachTier, ComputesEveryFunctionInEveryType) {
  if (GetParam() > cpu::best_tier()) GTEST_SKIP() << "this processor lacks the instructions";
  const auto run =
      cpu::dispatch_tier(GetParam(), []<cpu::Tier kTier>() { return &run_range<kTier>; });
  constexpr int kCount = 1003;
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    cpu::Floats::dispatch_with_float64(dtype, [&]<class T>() {
      std::vector<T> a(kCount), b(kCount), out(kCount);
      for (int i = 0; i < kCount; ++i) {
        a[i] = static_cast<T>(3 * std::sin(i * 1.0f));
        b[i] = static_cast<T>(6 * std::cos(i * 0.7f));
      }
      for (int index = 0; index < static_cast<int>(Function::kCount); ++index) {
        const auto function = static_cast<Function>(index);
        run({function, dtype, kCount, out.data(), {a.data(), b.data()}, {{{kCount}}}}, 0, kCount);
        for (int i = 0; i < kCount; ++i) {
          const double exact = expected(function, a[i], b[i]);
          const double bound = std::abs(exact) * std::numeric_limits<T>::epsilon() + 3e-6;
          ASSERT_NEAR(out[i], exact, bound) << "function " << index << ", element " << i;
        }
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, EachTier,
                         testing::Values(cpu::Tier::kBaseline, cpu::Tier::kAvx2,
                                         cpu::Tier::kAvx512));

}  // namespace
}  // namespace opkiln::kernels::elementwise
