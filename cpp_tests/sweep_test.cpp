// The sweep's plans on cards that are not at hand.

#include <gtest/gtest.h>

#include "kernels/core/cards.h"
#include "kernels/sweep/plan.h"

namespace opkiln::kernels::sweep {
namespace {

constexpr Traits kLargestRule{.inputs = 2, .summary_size = 3, .factor_count = 4};

template <class Body>
void each_case(const Body& body) {
  for (const Gpu& gpu : {kH100, kRtx3090, kRtx5090}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
      for (int64_t first = 1; first < (1 << 24); first += 1 + first / 3) {
        for (const int64_t second : {1, 7, 64, 3000}) body(gpu, dtype, first, second);
      }
    }
  }
}

TEST(SweepPlan, RunsAreCoveredAndFitTheCard) {
  each_case([](const Gpu& gpu, DType dtype, int64_t inner, int64_t outer) {
    const RunsPlan plan =
        plan_runs({Lines::Form::kRuns, outer, 5, inner}, dtype, kLargestRule, gpu);
    ASSERT_GE(plan.run_slots * 16, inner * size_of(dtype));
    ASSERT_GE(plan.chunks * plan.chunk_slots, plan.run_slots * outer);
    ASSERT_LE(plan.shared_bytes, gpu.shared_bytes);
    ASSERT_LE(plan.threads, kMaxRunThreads);
    ASSERT_EQ(plan.threads % 32, 0);
    ASSERT_EQ(plan.threads % plan.width, 0);
    ASSERT_TRUE(!plan.is_whole || plan.chunks <= gpu.max_cluster_size);
  });
}

TEST(SweepPlan, ColumnsAreCoveredAndFitTheCard) {
  each_case([](const Gpu& gpu, DType dtype, int64_t middle, int64_t inner) {
    const Lines lines{Lines::Form::kColumns, 3, middle, inner};
    const ColumnsPlan plan = plan_columns(lines, dtype, kLargestRule, gpu);
    ASSERT_GE(plan.tiles * plan.across * plan.lanes, lines.count());
    ASSERT_LE(plan.across * plan.down, kColumnThreads);
    ASSERT_LE(plan.shared_bytes, gpu.shared_bytes);
  });
}

TEST(SweepPlan, OneVeryWideRowFillsTheCard) {
  const RunsPlan plan = plan_runs(Lines::along_middle(1, 1 << 24, 1), DType::kFloat32, {}, kH100);
  EXPECT_GT(plan.blocks, 4 * kH100.sms);
}

}  // namespace
}  // namespace opkiln::kernels::sweep
