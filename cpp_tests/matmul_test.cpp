// The matmul planner.

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <string>

#include "kernels/core/cards.h"
#include "kernels/matmul/plan.h"

namespace opkiln::kernels::matmul {
namespace {

Params row_major(DType dtype, const Shape& shape) {
  return {.dtype = dtype,
          .shape = shape,
          .a = {nullptr, shape.m * shape.k, shape.k, 1},
          .b = {nullptr, shape.k * shape.n, 1, shape.n}};
}

std::string describe(const Shape& shape) {
  const Plan plan = plan_for(row_major(DType::kFloat32, shape), kH100);
  if (plan.route == Route::kPanels) return plan.panels.splits > 1 ? "split panels" : "panels";
  return "tile " + std::to_string(plan.tiled.tile);
}

// The shapes are ROUTES in py_tests/operators/test_matmul.py, which runs them.
TEST(MatmulPlan, TheTestedShapesReachEveryRoute) {
  std::set<std::string> reached;
  for (const Shape& shape :
       {Shape{200, 128, 128, 40}, Shape{300, 61, 63, 70}, Shape{1, 31, 4001, 2001},
        Shape{1, 4001, 3, 2001}, Shape{1, 70, 66, 50}, Shape{900, 15, 17, 19},
        Shape{1, 33, 35, 30001}, Shape{1, 1400, 1401, 300}, Shape{2, 400, 520, 2001}}) {
    reached.insert(describe(shape));
  }
  EXPECT_EQ(reached, (std::set<std::string>{"panels", "split panels", "tile 0", "tile 1", "tile 2",
                                            "tile 3", "tile 4", "tile 5"}));
  EXPECT_EQ(describe({1, 1400, 1401, 160}), "panels");
  EXPECT_EQ(describe({1, 400, 520, 4001}), "split panels");
}

TEST(MatmulPlan, EveryPlanKeepsItsLimits) {
  std::mt19937_64 random(1);
  const auto size = [&](unsigned bits) {
    return static_cast<int64_t>(1 + random() % (uint64_t{1} << random() % bits));
  };
  for (int trial = 0; trial < 20000; ++trial) {
    const Shape shape{trial % 2 == 0 ? 1 : size(10), size(23), size(23), size(23)};
    const DType dtype = trial % 3 == 0 ? DType::kBFloat16 : DType::kFloat32;
    ASSERT_NE(plan_for(row_major(dtype, shape), kRtx5090).route, Route::kPanels);

    const Plan plan = plan_for(row_major(dtype, shape), kH100);
    ASSERT_LE(plan.a_panel_bytes + plan.b_panel_bytes, kMaxPanelBytes);
    ASSERT_LE(plan.partial_sum_bytes, kMaxPartialSumBytes);
    if (plan.route == Route::kTiled) {
      ASSERT_EQ(plan.tiled.split_k % kTiles[plan.tiled.tile].tile_k, 0);
    }
    if (plan.route != Route::kPanels) continue;

    const Format format = format_for(size_of(dtype));
    const Shape& part = plan.panels.part;
    ASSERT_TRUE(part.m == shape.m || part.m % kPanelRows == 0);
    ASSERT_TRUE(part.n == shape.n || part.n % format.columns == 0);
    ASSERT_TRUE(dtype == DType::kFloat32 || part.k == shape.k);
    ASSERT_GE(ceil_div<int64_t>(min(part.k, shape.k), format.tile_k), plan.panels.splits);
  }
}

TEST(MatmulPlan, CublasKeepsAlignedAndSmall16BitProducts) {
  const auto is_ours = [](int64_t size) {
    return beats_cublas(row_major(DType::kBFloat16, {1, size, size, size}), kH100);
  };
  EXPECT_FALSE(is_ours(4096));
  EXPECT_FALSE(is_ours(513));
  EXPECT_TRUE(is_ours(4092));
  EXPECT_TRUE(is_ours(1025));
}

}  // namespace
}  // namespace opkiln::kernels::matmul
