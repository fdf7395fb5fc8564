// The attention planner, the divisor, each CPU tier, and the C++ API.

#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <opkiln/attention.h>

#include <vector>

#include "kernels/attention/cpu/cpu_tier.h"
#include "kernels/attention/plan.h"
#include "kernels/core/cards.h"

namespace opkiln::kernels::attention {
namespace {

constexpr Gpu kCards[] = {kH100, kA100, kRtx3090, kRtx5090, kB200, {4, kPortableSharedBytes, 1e5}};

Params shape_of(int batch, int queries, int kv_heads, int group, int dim, DType dtype) {
  return {.dtype = dtype,
          .batch = batch,
          .tokens = batch * queries,
          .kv_heads = kv_heads,
          .group = group,
          .dim = dim,
          .capacity = 1 << 20,
          .queries = queries,
          .window = kMaxCount};
}

TEST(Divisor, AgreesWithDivision) {
  for (const int value : {1, 2, 3, 5, 7, 16, 641, 65535, 65537, kMaxCount - 1, kMaxCount}) {
    const Divisor divisor(value);
    for (const int dividend : {0, 1, value - 1, value, INT32_MAX / value * value - 1, INT32_MAX}) {
      EXPECT_EQ(dividend / divisor, dividend / value);
      EXPECT_EQ(dividend % divisor, dividend % value);
    }
  }
}

void expect_sound(const Params& p, const Gpu& gpu) {
  const Plan plan = plan_for(p, gpu);
  EXPECT_GT(plan.decode.blocks + plan.prefill.blocks, 0);
  EXPECT_EQ(plan.decode.blocks, plan.kv_splits * plan.blocks_per_split);
  EXPECT_LE(plan.decode.shared_bytes, gpu.shared_bytes);
  EXPECT_LE(plan.prefill.shared_bytes, gpu.shared_bytes);
  EXPECT_GE(plan.padded_dim, p.dim);
  EXPECT_LE(plan.workspace_bytes, (45 << 20) + p.batch);
}

TEST(AttentionPlan, FitsEveryCardWithBoundedScratch) {
  const int offset = 0;
  for (const Gpu& gpu : kCards) {
    for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
      for (const int dim : {8, 64, 72, 128, 136, 256, 264, 512}) {
        for (const auto& [batch, queries] : {std::pair{1, 1}, {70000, 1}, {3, 5}, {1, 100000}}) {
          for (const auto& [kv_heads, group] : {std::pair{1, 71}, {8, 4}, {300, 1}}) {
            Params p = shape_of(batch, queries, kv_heads, group, dim, dtype);
            expect_sound(p, gpu);
            p.offsets.data = &offset;
            expect_sound(p, gpu);
          }
        }
      }
    }
  }
}

TEST(AttentionPlan, DividesKeysOnlyWhereItMay) {
  Params p = shape_of(1, 1, 8, 4, 128, DType::kFloat16);
  EXPECT_TRUE(plan_for(p, kCards[0]).decode.may_split);
  p.window = 64;
  EXPECT_EQ(plan_for(p, kCards[0]).workspace_bytes, 0);
  p.window = kMaxCount;
  p.batch_invariant = true;
  EXPECT_EQ(plan_for(p, kCards[0]).workspace_bytes, 0);
}

TEST(AttentionPlan, ClustersTakeOnlyCallsThatAreSurelyBrief) {
  Params p = shape_of(1, 1, 8, 4, 128, DType::kFloat16);
  EXPECT_EQ(plan_for(p, kCards[0]).cluster_size, 0);
  p.capacity = 1024;
  EXPECT_EQ(plan_for(p, kCards[0]).cluster_size, 8);
  EXPECT_EQ(plan_for(p, kCards[0]).workspace_bytes, 0);
  EXPECT_EQ(plan_for(p, kCards[1]).cluster_size, 0);
  p.batch_invariant = true;
  EXPECT_EQ(plan_for(p, kCards[0]).cluster_size, 0);
}

TEST(AttentionPlan, OneQueryHasItsOwnKernelForAFewRoundsOfWholeTiles) {
  Params p = shape_of(1, 1, 8, 4, 128, DType::kFloat16);
  p.capacity = 2048;
  p.page_size = 8;
  EXPECT_EQ(plan_for(p, kH100).one_query.blocks, 0);
  p.page_size = 16;
  EXPECT_EQ(plan_for(p, kH100).one_query.blocks, 64);
  EXPECT_LT(2 * plan_for(p, kH100).one_query.min_shared_bytes, kH100.shared_bytes);
  p.capacity = 4096;
  EXPECT_GT(2 * plan_for(p, kH100).one_query.min_shared_bytes, kH100.shared_bytes);
  p.capacity += 16;
  EXPECT_EQ(plan_for(p, kH100).one_query.blocks, 0);
  p.window = 128;
  EXPECT_EQ(plan_for(p, kH100).one_query.blocks, 8);
}

TEST(AttentionPlan, OneQueryWithoutClustersTakesMoreRoundsAndAWorkspace) {
  Params p = shape_of(1, 1, 8, 4, 128, DType::kFloat16);
  p.page_size = 16;
  p.capacity = 8192;
  EXPECT_EQ(plan_for(p, kA100).one_query.blocks, 64);
  EXPECT_EQ(plan_for(p, kA100).workspace_bytes, 32 * 8 * (128 + 1) * sizeof(float));
  p.capacity += 16;
  EXPECT_EQ(plan_for(p, kA100).one_query.blocks, 0);
  p.window = 128;
  EXPECT_EQ(plan_for(p, kA100).one_query.blocks, 8);
  EXPECT_EQ(plan_for(p, kA100).workspace_bytes, 0);
}

TEST(AttentionCpu, EveryTierMatchesATen) {
  constexpr int kRows = 6;
  constexpr int kKeys = 75;
  constexpr int kDim = 40;
  for (const auto& [dtype, scalar] :
       {std::pair{DType::kFloat32, at::kFloat}, {DType::kFloat16, at::kHalf}}) {
    const at::Tensor q = at::randn({kRows, kDim}).to(scalar);
    const at::Tensor kv = at::randn({kKeys, kDim}).to(scalar);
    const at::Tensor expected =
        at::mm(at::mm(q.to(at::kFloat), kv.to(at::kFloat).t()).softmax(1), kv.to(at::kFloat));
    const int page = 0;
    Params p = shape_of(1, 1, 1, kRows, kDim, dtype);
    p.q = {static_cast<const char*>(q.const_data_ptr()), 0, kDim * q.element_size()};
    p.k = p.v = {static_cast<char*>(kv.data_ptr()), 0, kDim * q.element_size(), 0};
    p.page_size = kKeys;
    p.page_table = {&page, 1, false};
    p.scale = 1;
    const Task task = whole_task(p, {.queries = 1, .keys = kKeys}, 0, 0, kCpuRows);

    for (int tier = 0; tier <= static_cast<int>(cpu::best_tier()); ++tier) {
      std::vector<RowState> states(kRows);
      cpu::dispatch_tier(static_cast<cpu::Tier>(tier),
                         [&]<cpu::Tier kTier>() { run_task<kTier>(p, task, states.data()); });
      for (int row = 0; row < kRows; ++row) {
        const at::Tensor ours = at::from_blob(states[row].acc, {kDim}) / states[row].row_sum;
        EXPECT_TRUE(at::allclose(ours, expected[row], 1e-4, 1e-4)) << "tier " << tier;
      }
    }
  }
}

TEST(AttentionApi, WritesAndAttends) {
  const at::Tensor both = at::zeros({3, 2, 4, 1, 8});
  const at::Tensor k_cache = both.select(1, 0);
  const at::Tensor v_cache = both.select(1, 1);
  const at::Tensor ones = at::ones({1, 1, 8});
  opkiln::kv_cache_write(k_cache, v_cache, ones, ones, at::tensor({8}));
  opkiln::kv_cache_write_combined(both, ones, 3 * ones, at::tensor({9}), "P2NHD");
  const auto [out, lse] = opkiln::flash_attention_paged(
      ones.unsqueeze(0), k_cache, v_cache, at::tensor({2}).view({1, 1}), at::tensor({2}));
  EXPECT_TRUE(at::allclose(out, 2 * ones));
  EXPECT_FLOAT_EQ(lse.item<float>(), std::sqrt(8.F) + std::log(2.F));
}

}  // namespace
}  // namespace opkiln::kernels::attention
